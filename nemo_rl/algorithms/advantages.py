"""Rewards become advantages, and trajectories become the policy's samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl.algorithms.rollouts import Group
from nemo_rl.config.schema.grpo import GrpoConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.records.trajectory import Sample, Trajectory

# Peers that differ this much less than the response differs from them count as equal. Otherwise, leaving one out of
# a nearly equal group gives it an advantage of thousands.
_NEARLY_EQUAL = 0.01


@dataclass(frozen=True)
class Scored:
    sample: Sample | None  # None: left out of the loss
    advantage: float
    prompt: Prompt


def to_samples(groups: Sequence[Group], config: GrpoConfig) -> list[Scored]:
    """One for each trajectory. A failed verification takes no part in baselines; a filtered response does."""
    scored = []
    for group in groups:
        rewards = [shaped_reward(trajectory, config) for trajectory in group.trajectories]
        known = iter(advantages(np.array([reward for reward in rewards if reward is not None]), config))
        for trajectory, reward in zip(group.trajectories, rewards, strict=True):
            advantage = 0.0 if reward is None else float(next(known))
            is_masked = (
                reward is None or not len(trajectory.logprobs) or (config.overlong_filtering and trajectory.truncated)
            )
            sample = None if is_masked else _sample(trajectory, advantage, (reward or 0) > 0)
            scored.append(Scored(sample, advantage, group.prompt))
    return scored


def _sample(trajectory: Trajectory, advantage: float, positive: bool) -> Sample:
    columns = {"sampler": trajectory.logprobs, "advantage": advantage, "positive": float(positive)}
    return Sample(trajectory.prompt, trajectory.response, trajectory.written, columns, trajectory.routes)


def shaped_reward(trajectory: Trajectory, config: GrpoConfig) -> float | None:
    reward, scaling, shaping = trajectory.reward, config.reward_scaling, config.reward_shaping
    if reward is None:
        return None
    if scaling.enabled:
        source, target = (scaling.source_min, scaling.source_max), (scaling.target_min, scaling.target_max)
        reward = float(np.interp(reward, source, target))
    if not shaping.enabled:
        return reward
    if shaping.stop_properly_penalty_coef is not None:
        return reward * shaping.stop_properly_penalty_coef if trajectory.truncated else reward
    excess = len(trajectory.logprobs) - (shaping.max_response_length - shaping.overlong_buffer_length)
    return reward - max(excess, 0) / shaping.overlong_buffer_length * shaping.overlong_buffer_penalty


def advantages(rewards: NDArray[np.float64], config: GrpoConfig) -> NDArray[np.float64]:
    """Of one group."""
    count = len(rewards)
    if not config.learns_from_rewards:
        return np.zeros(count)
    # [response, peer]. Measured from the response, so that equal rewards give exactly 0.
    ahead = rewards[:, None] - rewards
    if config.use_leave_one_out_baseline and count > 1:
        ahead = ahead[~np.eye(count, dtype=bool)].reshape(count, -1)
    result = ahead.sum(1) / max(ahead.shape[1], 1)
    if config.normalize_rewards and ahead.shape[1] > 1:
        spread = ahead.std(1, ddof=1)
        result = np.where(spread > _NEARLY_EQUAL * np.abs(result), result / (spread + 1e-6), result)
    return np.clip(result, config.advantage_clip_low, config.advantage_clip_high)
