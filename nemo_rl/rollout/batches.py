"""A step's groups: the next prompts' rollouts, or under dynamic sampling, the next that can teach something.

Asynchronous rollouts are the same, with the rounds of later steps started early. Steps take them in order, so no group
is dropped for being slow, and none can be older than the number of rounds that were ahead of it.
"""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, replace
from statistics import fmean

from nemo_rl.config import Config
from nemo_rl.config.schema.asynchrony import Asynchrony
from nemo_rl.config.schema.grpo import OnlineConfig
from nemo_rl.data.prompts import PromptStream
from nemo_rl.errors import RunError
from nemo_rl.generation.group import Engines
from nemo_rl.records.trajectory import Trajectory
from nemo_rl.rollout.inputs import Inputs
from nemo_rl.rollout.rollouts import Group, RolloutRound, Rollouts
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutBatch:
    groups: list[Group]  # to train on
    generated: list[Group]  # those, and any that dynamic sampling passed over
    rounds: int
    dropped_prompts: int
    prompts_drawn: int  # by this step and those before it, which is where a resumed run goes on

    @property
    def trajectories(self) -> list[Trajectory]:
        """All that were generated."""
        return [trajectory for group in self.generated for trajectory in group.trajectories]

    def age(self, step: int) -> int:
        """The age of the oldest token, in steps."""
        versions = (t.versions.min(initial=step - 1) for group in self.groups for t in group.trajectories)
        return step - 1 - int(min(versions))


class Batches:
    def __init__(self, prompts: PromptStream, rollouts: Rollouts, config: OnlineConfig, asynchrony: Asynchrony) -> None:
        self._prompts, self._rollouts, self._config = prompts, rollouts, config
        self._started = deque[tuple[RolloutRound, int, int]]()  # with its dropped prompts, and the next position
        self._starting: asyncio.Task[None] | None = None
        held = asynchrony.max_held // config.prompts_per_round if asynchrony.max_held else asynchrony.max_age + 1
        self._most_started = min(asynchrony.max_age + 1, held)
        self._phase = "exposed_generation" if self._most_started > 1 else "generation"

    @classmethod
    def of(cls, config: Config, inputs: Inputs, engines: Engines, timer: Timer) -> "Batches":
        rollouts = Rollouts.of(config, inputs, engines, timer)
        if limit := config.asynchrony.max_generating:
            rollouts = replace(rollouts, slots=asyncio.Semaphore(limit))
        return cls(inputs.prompts, rollouts, config.online, config.asynchrony)

    @property
    def exhausted(self) -> bool:
        return not (self._started or self._prompts.remaining)

    async def next(self, step: int) -> RolloutBatch:
        """Short, or empty, only when the last epoch ends. The refit to the step before has begun."""
        config, batch = self._config, RolloutBatch([], [], 0, 0, self._prompts.position)
        while len(batch.groups) < config.num_prompts_per_step and not self.exhausted:
            if batch.rounds == config.dynamic_sampling_max_gen_batches:
                raise _too_few(batch, config)
            with self._rollouts.timer("data_processing"):
                self._start_rounds(1)
            round_, dropped, drawn = self._started.popleft()
            self._look_ahead(min(self._most_started - 1, config.max_num_steps - step))
            batch = self._extended(batch, await round_.finish(self._rollouts.timer, self._phase), dropped, drawn)
        if not batch.groups:
            if batch.generated and len(batch.generated) + self._prompts.dropped == self._prompts.position:
                raise _too_few(batch, config)  # the whole run would end without one update
            logger.warning("The data is used up (grpo.max_num_epochs), so the run ends with no further step.")
        return batch

    async def upcoming(self) -> RolloutBatch | None:
        """What `next` is going to return, if the rounds that start before that call fill a step. It takes nothing."""
        if self._starting:
            await asyncio.shield(self._starting)
        batch = RolloutBatch([], [], 0, 0, 0)
        for round_, dropped, drawn in list(self._started)[: self._config.dynamic_sampling_max_gen_batches]:
            batch = self._extended(batch, await asyncio.shield(round_.groups), dropped, drawn)
            if len(batch.groups) == self._config.num_prompts_per_step:
                return batch
        return None

    def _extended(self, batch: RolloutBatch, groups: list[Group], dropped: int, drawn: int) -> RolloutBatch:
        config = self._config
        kept = [group for group in groups if not config.use_dynamic_sampling or len(set(group.rewards)) > 1]
        kept = (batch.groups + kept)[: config.num_prompts_per_step]
        return RolloutBatch(kept, batch.generated + groups, batch.rounds + 1, batch.dropped_prompts + dropped, drawn)

    def _look_ahead(self, count: int) -> None:
        """Later steps' rounds start when the engines have woken. The policy has been given its batch by then."""

        async def start() -> None:
            await self._rollouts.engines.until_serving()
            self._start_rounds(count)

        if self._starting and not self._starting.cancel():
            self._starting.result()
        self._starting = asyncio.create_task(start()) if count else None

    def _start_rounds(self, count: int) -> None:
        stream = self._prompts
        while len(self._started) < count and stream.remaining:
            dropped, prompts = stream.dropped, stream.take(self._config.prompts_per_round)
            self._started.append((self._rollouts.start(prompts), stream.dropped - dropped, stream.position))


def _too_few(batch: RolloutBatch, config: OnlineConfig) -> RunError:
    kept, generated = batch.groups, batch.generated
    rewards = [reward for group in generated for reward in group.rewards]
    return RunError(
        f"Dynamic sampling found {len(kept)} of the {config.num_prompts_per_step} groups that a step needs: in the "
        f"other {len(generated) - len(kept)}, every response had the same reward (mean {fmean(rewards):.3g}).\n"
        "  The task is too hard or too easy. Check the reward, or raise grpo.dynamic_sampling_max_gen_batches."
    )
