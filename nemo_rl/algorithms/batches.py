"""A step's groups: the next prompts' rollouts, or under dynamic sampling, the next that can teach something."""

import logging
from dataclasses import dataclass
from statistics import fmean

from nemo_rl.algorithms.rollouts import Group, Rollouts
from nemo_rl.config.schema.grpo import GrpoConfig
from nemo_rl.data.prompts import PromptStream
from nemo_rl.errors import RunError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    groups: list[Group]  # to train on
    generated: list[Group]  # those, and any that dynamic sampling passed over
    rounds: int
    dropped_prompts: int


@dataclass(frozen=True)
class Batches:
    prompts: PromptStream
    rollouts: Rollouts
    config: GrpoConfig

    @property
    def exhausted(self) -> bool:
        return not self.prompts.remaining

    async def next(self, step: int) -> Batch:
        """Short, or empty, only when the last epoch ends."""
        config, wanted, dropped = self.config, self.config.num_prompts_per_step, self.prompts.dropped
        kept: list[Group] = []
        generated: list[Group] = []
        rounds = 0
        while len(kept) < wanted and not self.exhausted:
            if rounds == config.dynamic_sampling_max_gen_batches:
                raise _too_few(kept, generated, config)
            with self.rollouts.timer("data_processing"):
                prompts = self.prompts.take(int(wanted * config.batch_multiplier))
            groups = await self.rollouts.collect(prompts)
            kept += [group for group in groups if not config.use_dynamic_sampling or len(set(group.rewards)) > 1]
            generated += groups
            rounds += 1
        if generated and not kept and len(generated) + self.prompts.dropped == self.prompts.position:
            raise _too_few(kept, generated, config)  # the whole run would end without one update
        if not kept:
            logger.warning(
                "The data is used up (grpo.max_num_epochs), so the run ends with no further step or validation."
            )
        return Batch(kept[:wanted], generated, rounds, self.prompts.dropped - dropped)


def _too_few(kept: list[Group], generated: list[Group], config: GrpoConfig) -> RunError:
    rewards = [reward for group in generated for reward in group.rewards]
    return RunError(
        f"Dynamic sampling found {len(kept)} of the {config.num_prompts_per_step} groups that a step needs: in the "
        f"other {len(generated) - len(kept)}, every response had the same reward (mean {fmean(rewards):.3g}).\n"
        "  The task is too hard or too easy. Check the reward, or raise grpo.dynamic_sampling_max_gen_batches."
    )
