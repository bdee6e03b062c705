from dataclasses import replace

import numpy as np

from nemo_rl.data.examples import Example
from nemo_rl.data.prompts import Prompt
from nemo_rl.records.trajectory import Trajectory
from nemo_rl.rollout.rollouts import Group
from nemo_rl.tracking.samples import LoggedSample


def trajectory(reward, length=3, finish_reason="stop"):
    tokens = np.ones(length, np.int32)
    return Trajectory(tokens[:1], tokens, tokens > 0, -tokens.astype(np.float32), tokens, finish_reason, 0, "", reward)


def group(*rewards):
    return Group(None, [reward if isinstance(reward, Trajectory) else trajectory(reward) for reward in rewards])


def example(dataset="mine", env="mine", prompt="2+2?"):
    return Example([{"role": "user", "content": prompt}], "4", {}, f"{dataset}.csv:2", env, dataset=dataset)


def group_of(*rewards, dataset="mine", env="mine"):
    """A group with a prompt. A reward is a number, None, or a mapping of named rewards."""
    trajectories = [
        replace(trajectory(sum(own.values())), components=own) if isinstance(own, dict) else trajectory(own)
        for own in rewards
    ]
    return Group(Prompt(example(dataset, env), trajectories[0].prompt, 0), trajectories)


def sample(reward=1.0, **fields):
    return LoggedSample(
        **{"group": 0, "prompt": "q", "response": "", "finish_reason": "stop", "reward": reward} | fields
    )
