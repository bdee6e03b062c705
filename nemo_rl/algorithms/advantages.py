"""Rewards become advantages, and trajectories become the policy's samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl.algorithms.gae import turn_starts
from nemo_rl.config.import_paths import import_function
from nemo_rl.config.schema.grpo import GrpoConfig, OnlineConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.errors import blaming
from nemo_rl.errors import RunError
from nemo_rl.records.trajectory import Sample, Trajectory, masks_by_branch
from nemo_rl.rollout.rollouts import Group

# Peers that differ this much less than the response differs from them count as equal. Otherwise, leaving one out of
# a nearly equal group gives it an advantage of thousands.
_NEARLY_EQUAL = 0.01


@dataclass(frozen=True)
class AdvantageInputs:
    """A step's responses, without those whose reward failed. Every array is [responses], and groups follow in order."""

    rewards: NDArray[np.float64]  # after scaling and shaping
    named_rewards: dict[str, NDArray[np.float64]]  # as the reward returned them; 0 where a response lacks the name
    lengths: NDArray[np.int64]  # of the loss mask
    group_sizes: list[int]
    config: GrpoConfig  # the recipe's grpo section

    def by_group(self, values: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        return np.split(values, np.cumsum(self.group_sizes)[:-1])


@dataclass
class ScoredSample:
    sample: Sample | None  # None: left out of the loss
    advantage: float  # with a critic, the mean over its tokens, once the updater has estimated them
    prompt: Prompt


def grpo_advantages(batch: AdvantageInputs) -> NDArray[np.float64]:
    """The default estimator: a reward minus the mean of its group, over the group's standard deviation."""
    return np.concatenate([_group_advantages(rewards, batch.config) for rewards in batch.by_group(batch.rewards)])


def _group_advantages(rewards: NDArray[np.float64], config: GrpoConfig) -> NDArray[np.float64]:
    ahead = rewards[:, None] - rewards  # [response, peer]; measured from the response, so equal rewards give exactly 0
    if config.use_leave_one_out_baseline and len(rewards) > 1:
        ahead = ahead[~np.eye(len(rewards), dtype=bool)].reshape(len(rewards), -1)
    result = ahead.sum(1) / ahead.shape[1]
    if config.normalize_rewards and ahead.shape[1] > 1:
        spread = ahead.std(1, ddof=1)
        result = np.where(spread > _NEARLY_EQUAL * np.abs(result), result / (spread + 1e-6), result)
    return result


def to_samples(groups: Sequence[Group], config: OnlineConfig) -> list[ScoredSample]:
    """One for each trajectory. A failed reward takes no part in baselines; a filtered response does."""
    rewarded = [[trajectory for trajectory in group.trajectories if trajectory.reward is not None] for group in groups]
    trajectories = [trajectory for group in rewarded for trajectory in group]
    rewards = np.array([shaped_reward(trajectory, config) for trajectory in trajectories])
    totals = dict(zip(trajectories, rewards.tolist(), strict=True))  # before an estimator can change them
    estimates = _estimate(_inputs(rewarded, rewards, config)) if isinstance(config, GrpoConfig) else 0 * rewards
    advantages = dict(zip(trajectories, estimates.tolist(), strict=True))

    def sample(trajectory: Trajectory) -> Sample | None:
        if (
            trajectory.reward is None
            or not len(trajectory.logprobs)
            or (config.overlong_filtering and trajectory.truncated)
        ):
            return None
        columns = {
            "sampler": trajectory.logprobs,
            "advantage": advantages[trajectory],
            "positive": float(totals[trajectory] > 0),
        }
        if not isinstance(config, GrpoConfig):
            columns["reward"] = token_rewards(trajectory, totals[trajectory], config)
        tokens = trajectory.prompt, trajectory.response, trajectory.loss_mask
        return Sample(*tokens, columns, trajectory.replay, branches=trajectory.branches)

    return [ScoredSample(sample(t), advantages.get(t, 0.0), g.prompt) for g in groups for t in g.trajectories]


def _inputs(groups: list[list[Trajectory]], rewards: NDArray[np.float64], config: GrpoConfig) -> AdvantageInputs:
    trajectories = [trajectory for group in groups for trajectory in group]
    names = sorted({name for trajectory in trajectories for name in trajectory.components})
    named = {name: np.array([trajectory.components.get(name, 0.0) for trajectory in trajectories]) for name in names}
    lengths = np.array([len(trajectory.logprobs) for trajectory in trajectories])
    return AdvantageInputs(rewards, named, lengths, [len(group) for group in groups if group], config)


def _estimate(batch: AdvantageInputs) -> NDArray[np.float64]:
    config, estimator = batch.config, batch.config.adv_estimator
    if not (config.learns_from_rewards and batch.group_sizes):
        return np.zeros(len(batch.rewards))
    if not estimator.custom:
        advantages = grpo_advantages(batch)
    else:
        with blaming(key := "grpo.adv_estimator.custom"):
            advantages = np.asarray(import_function(estimator.custom)(batch, **estimator.options), np.float64)
        if advantages.shape != batch.rewards.shape or not np.isfinite(advantages).all():
            found = f"an array of {list(advantages.shape)}" if np.isfinite(advantages).all() else "NaN or infinity"
            raise RunError(f"{key} returned {found}.\n  Return {len(batch.rewards)} finite numbers in one array.")
    return np.clip(advantages, config.advantage_clip_low, config.advantage_clip_high)


def token_rewards(trajectory: Trajectory, total: float, config: OnlineConfig) -> NDArray[np.float64]:
    """[labels]: a turn's reward is on its last token. The last turn has what is left of `total`, which is shaped.

    A tree has no rewards for turns, and each of its branches ends with `total`.
    """
    rewards = np.zeros(len(trajectory.logprobs))
    if trajectory.branches:
        rewards[np.cumsum([mask.sum() for mask in masks_by_branch(trajectory)]) - 1] = total
        return rewards
    scaling = config.reward_scaling
    slope = (
        (scaling.target_max - scaling.target_min) / (scaling.source_max - scaling.source_min) if scaling.enabled else 1
    )
    turns = [
        message["reward"] for message in trajectory.messages if message["role"] == "assistant" and "reward" in message
    ]
    for next_start, reward in zip(turn_starts(trajectory.loss_mask)[1:], turns[:-1], strict=False):
        rewards[next_start - 1] = slope * reward
    rewards[-1] = total - rewards.sum()
    return rewards


def shaped_reward(trajectory: Trajectory, config: OnlineConfig) -> float | None:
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
