"""Scoring held-out prompts. They get the same seeds every time, so a change in the score is a change in the policy."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from statistics import fmean

from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.grpo import GrpoConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.generation.group import Engines
from nemo_rl.records.sampling import Sampling
from nemo_rl.rollout.inputs import Inputs
from nemo_rl.rollout.rollouts import Group, Rollouts
from nemo_rl.rollout.scores import CORRECT, mean_reward, solved
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    groups: list[Group]
    metrics: Metrics


@dataclass(frozen=True)
class Validator:
    prompts: Sequence[Prompt]
    rollouts: Rollouts
    config: GrpoConfig
    overlong: int = 0  # prompts that were too long to be among `prompts`
    ranks_by_pass_k: bool = False

    @classmethod
    def of(cls, config: Config, inputs: Inputs, engines: Engines, timer: Timer) -> "Validator":
        generation, grpo, saving = config.policy.generation, config.grpo, config.checkpointing
        sampling = Sampling(generation.val_temperature, generation.val_top_p, generation.val_top_k)
        rollouts = Rollouts.of(config, inputs, engines, timer)
        rollouts = replace(rollouts, settings=replace(rollouts.settings, sampling=sampling), seed=(grpo.seed, 1))
        rollouts = replace(rollouts, group_size=grpo.val_num_generations_per_prompt)
        ranks_by_pass_k = saving.enabled and saving.metric_name == "val:pass_k"
        prompts = inputs.validation if engines.workers else []
        return cls(prompts, rollouts, grpo, len(inputs.overlong_validation), ranks_by_pass_k)

    async def run(self) -> Validation:
        parts = batched(self.prompts, self.config.val_batch_size or len(self.prompts))
        with self.rollouts.timer("total_validation_time"):
            groups = [group for part in parts for group in await self.rollouts.collect(part)]
        return Validation(groups, validation_metrics(groups, self.overlong) | {"dropped_prompts": self.overlong})

    def is_due(self, step: int, is_last: bool) -> bool:
        config = self.config
        periodic = config.val_period and step % config.val_period == 0 and step >= config.val_start_at
        is_due = periodic or (is_last and config.val_at_end) if step else config.val_at_start
        return bool(self.prompts and is_due)

    def is_good_enough(self, metrics: Metrics) -> bool:
        metric, threshold = self.config.stop_at_validation_metric, self.config.stop_at_validation_threshold
        if threshold is None or metrics.get(f"validation/{metric}", -math.inf) < threshold:
            return False
        logger.info("Validation %s has reached %g, so the run ends.", metric, threshold)
        return True

    async def for_training(self) -> Validation:
        validation = await self.run()
        wanted = {
            "grpo.stop_at_validation_metric": (self.config.stop_at_validation_metric, "reward"),
            "checkpointing.metric_name": ("pass_k" if self.ranks_by_pass_k else None, "val:reward"),
        }
        for key, (metric, instead) in wanted.items():
            if metric and metric not in validation.metrics:
                cause = f"There is no {metric}, since the rewards do not say which responses are right."
                raise refuse(key, cause, f"Set it to {instead}, or return a reward named `{CORRECT}` that is 0 or 1.")
        return validation


def validation_metrics(groups: Sequence[Group], overlong: int = 0) -> Metrics:
    """Scores unshaped rewards. Failed rewards count as unsolved, as do the `overlong` prompts, which got no answer."""
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    rewards = [t.reward for t in trajectories] + [None] * (overlong * len(groups[0].trajectories))
    metrics = {
        "reward": mean_reward(rewards),
        "avg_length": fmean(len(trajectory.response) for trajectory in trajectories),
        "verifier_failures": sum(trajectory.reward is None for trajectory in trajectories),
    }
    if verdicts := solved(groups):
        metrics["accuracy"] = sum(map(sum, verdicts)) / len(rewards)
        metrics["pass_k"] = sum(map(any, verdicts)) / (len(groups) + overlong)
    return metrics
