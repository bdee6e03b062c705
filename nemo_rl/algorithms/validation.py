"""Scoring held-out prompts. They get the same seeds every time, so a change in the score is a change in the policy."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean

from nemo_rl.algorithms.rollouts import Group, Rollouts
from nemo_rl.config.schema.grpo import GrpoConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.tracking.sinks import Metrics

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validator:
    prompts: Sequence[Prompt]
    rollouts: Rollouts
    config: GrpoConfig

    async def at_start(self, step: int) -> list[Group]:
        """A resumed run has had its start."""
        return await self.run() if step == 0 and self.config.val_at_start and self.prompts else []

    async def if_due(self, step: int, is_last: bool) -> list[Group]:
        """Empty when it is not."""
        config = self.config
        periodic = config.val_period and step % config.val_period == 0 and step >= config.val_start_at
        is_due = periodic or (is_last and config.val_at_end)
        return await self.run() if is_due and self.prompts else []

    async def run(self) -> list[Group]:
        parts = batched(self.prompts, self.config.val_batch_size or len(self.prompts))
        with self.rollouts.timer("total_validation_time"):
            return [group for part in parts for group in await self.rollouts.collect(part)]

    def is_good_enough(self, metrics: Metrics) -> bool:
        metric, threshold = self.config.stop_at_validation_metric, self.config.stop_at_validation_threshold
        if threshold is None or metrics.get(f"validation/{metric}", -math.inf) < threshold:
            return False
        logger.info("Validation %s has reached %g, so the run ends.", metric, threshold)
        return True


def validation_metrics(groups: Sequence[Group]) -> Metrics:
    """On raw rewards. A response passes when its reward is positive."""
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    return {
        "accuracy": fmean(reward for group in groups for reward in group.rewards),
        "pass_k": fmean(max(group.rewards) > 0 for group in groups if group.rewards),
        "avg_length": fmean(len(trajectory.response) for trajectory in trajectories),
        "verifier_failures": sum(trajectory.reward is None for trajectory in trajectories),
    }
