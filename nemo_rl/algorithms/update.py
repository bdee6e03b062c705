"""A step's optimizer updates. The guard has its say before the first of them changes a weight."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import batched
from pathlib import Path

import numpy as np

from nemo_rl.algorithms.advantages import Scored
from nemo_rl.algorithms.guard import Guard
from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.config.schema.loss import LossConfig
from nemo_rl.distributed.supervisor import uninterrupted
from nemo_rl.errors import RunError
from nemo_rl.losses.grpo import GrpoLoss
from nemo_rl.losses.mismatch import ERROR
from nemo_rl.policy.spec import REPLAY_COUNTS, PassResult
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample
from nemo_rl.tracking.sinks import Metrics
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)

_LEAST_JUDGED = 16
_NO_UPDATE: Metrics = {
    "loss": 0.0,
    "grad_norm": 0.0,
    "num_valid_samples": 0,
    "global_valid_seqs": 0,
    "global_valid_toks": 0,
}
Samples = dict[int, Sample]  # those that take part in the loss, by their place in the step


@dataclass
class SkippedUpdates:
    window: int
    last_step: float = -math.inf
    repeat: RunError | None = None

    def note(self, step: int, loss: float, batch: Path) -> None:
        what = f"The gradient at step {step} is not finite (the loss is {loss:g})"
        if step - self.last_step <= self.window:
            self.repeat = RunError(
                f"{what}, and neither was the one at step {self.last_step}. No weight has changed by either.\n"
                f"  Look for extreme rewards or log-probabilities in {batch}, or lower the learning rate."
            )
        logger.warning("%s, so that update is skipped. Its rollouts are in %s.", what, batch)
        self.last_step = step

    def stop_if_repeated(self) -> None:
        if self.repeat:
            raise self.repeat


@dataclass
class Changes:
    """How far the step in progress has come. A policy between two of a step's updates belongs to no step."""

    have_begun: bool = False
    updates_left: int = 0


@dataclass(frozen=True)
class Updater:
    sharing: DeviceSharing
    guard: Guard
    config: LossConfig
    sampling: Sampling
    update_size: int
    sample_error_limit: float | None
    mtp_weight: float
    skipped: SkippedUpdates
    timer: Timer
    changes: Changes = field(default_factory=Changes, kw_only=True)

    async def train(self, step: int, scored: Sequence[Scored], age: int, keep_batch: Callable[[], Path]) -> Metrics:
        """Ctrl-C, or the failure of an engine, waits for it: a policy cannot be saved between two of its updates."""
        self.skipped.stop_if_repeated()
        with self.timer("logprob_inference_prep"):
            await self.sharing.give_to_policy()
        return await uninterrupted(self._train(step, scored, self.guard.at_age(age), keep_batch))

    async def _train(
        self, step: int, scored: Sequence[Scored], guard: Guard, keep_batch: Callable[[], Path]
    ) -> Metrics:
        samples = {index: entry.sample for index, entry in enumerate(scored) if entry.sample}
        with self.timer("policy_and_reference_logprobs"):
            # In a step's only update, the old log-probabilities are the current ones, and need no pass of their own.
            if samples and (len(scored) > self.update_size or self.sample_error_limit):
                samples = await self._with_column("old", samples, self.sampling)
                guard.check_step(step, list(samples.values()), [s.columns["old"] for s in samples.values()])
                samples = {index: sample for index, sample in samples.items() if self._is_trusted(sample)}
            if samples and self.config.reference_policy_kl_penalty:
                samples = await self._with_column("reference", samples, Sampling(self.sampling.temperature))
        if not samples:
            logger.warning("Step %d changes no weight: every response is masked.", step)
            return dict(_NO_UPDATE)

        samples = await self._completed(samples, scored)
        with self.timer("training_prep"):
            updates = batched(range(len(scored)), self.update_size)
            parts = [[samples[index] for index in update if index in samples] for update in updates]
        self.changes.updates_left = sum(map(bool, parts))
        with self.timer("policy_training"):
            results = [await self._update(step, part, guard, keep_batch) for part in parts if part]
        applied = [result for result in results if result]
        skipped = {"skipped_updates": len(results) - len(applied)} if len(applied) < len(results) else {}
        return (_combined(applied) or _NO_UPDATE) | skipped

    async def _completed(self, samples: Samples, scored: Sequence[Scored]) -> Samples:
        """With whatever else `_objective` reads."""
        return samples

    def _objective(self, loss: GrpoLoss) -> GrpoLoss:
        return loss

    async def _with_column(self, name: str, samples: Samples, sampling: Sampling) -> Samples:
        logprobs = await self.sharing.policy.forward(list(samples.values()), sampling, reference=name == "reference")
        return {
            i: sample.with_columns(**{name: own}) for (i, sample), own in zip(samples.items(), logprobs, strict=True)
        }

    def _is_trusted(self, sample: Sample) -> bool:
        error = np.exp(np.abs(sample.columns["sampler"] - sample.columns["old"])).mean()
        return self.sample_error_limit is None or bool(error <= self.sample_error_limit)

    async def _update(self, step: int, samples: list[Sample], guard: Guard, keep_batch: Callable[[], Path]) -> Metrics:
        """Empty if it is skipped."""
        loss, needed = self._loss(samples)
        result = await self.sharing.policy.forward_backward(needed, self.sampling, loss)
        if not guard.allows(step, result.statistics.pop(ERROR)) and "old" not in needed[0].columns:
            guard.check_step(step, needed, await self.sharing.policy.forward(needed, self.sampling))

        had_begun, self.changes.have_begun = self.changes.have_begun, True
        update = await self.sharing.policy.step(step)
        self.changes.updates_left -= 1
        if not math.isfinite(update.grad_norm):
            self.changes.have_begun = had_begun
            self.skipped.note(step, result.statistics["loss"], keep_batch())
            if not had_begun:  # otherwise the step has to end first, so that it can be saved
                self.skipped.stop_if_repeated()
            return {}
        counts = {
            "num_valid_samples": len(samples),
            "global_valid_seqs": len(samples),
            "global_valid_toks": loss.tokens,
        }
        counts["num_skipped_samples"] = loss.skipped_samples
        rerouted, replayed = (result.statistics.pop(name, 0) for name in REPLAY_COUNTS)
        replay = {"router_replay/rerouted_share": rerouted / replayed} if replayed else {}
        return result.statistics | replay | asdict(update) | counts

    def _loss(self, samples: list[Sample]) -> tuple[GrpoLoss, list[Sample]]:
        """And the samples that need a pass. The guard always gets some to judge."""

        def tokens(own: Iterable[Sample]) -> int:
            return sum(len(sample.columns["sampler"]) for sample in own)

        positive = (sample for sample in samples if sample.columns["positive"])
        loss = self._objective(GrpoLoss(self.config, tokens(samples), len(samples), tokens(positive), self.mtp_weight))
        idle = [sample for sample in samples if loss.needs_advantage and not sample.columns["advantage"]]
        skipped = set(idle[: max(0, len(samples) - _LEAST_JUDGED)])
        needed = [sample for sample in samples if sample not in skipped]
        return replace(loss, skipped_tokens=tokens(skipped), skipped_samples=len(skipped)), needed


def _combined(updates: list[Metrics]) -> Metrics:
    """Counts add up, extremes stay extremes, and the rest is averaged."""
    total = PassResult()
    for update in updates:
        total.add(PassResult(statistics=update))
    kept = ("_min", "_max", "flops", "_samples", "global_valid_seqs", "global_valid_toks")
    return {name: value if name.endswith(kept) else value / len(updates) for name, value in total.statistics.items()}
