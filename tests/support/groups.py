import numpy as np

from nemo_rl.records.trajectory import Trajectory
from nemo_rl.rollout.rollouts import Group


def trajectory(reward, length=3, finish_reason="stop"):
    tokens = np.ones(length, np.int32)
    return Trajectory(tokens[:1], tokens, tokens > 0, -tokens.astype(np.float32), tokens, finish_reason, 0, "", reward)


def group(*rewards):
    return Group(None, [reward if isinstance(reward, Trajectory) else trajectory(reward) for reward in rewards])
