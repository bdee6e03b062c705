"""A step's optimizer updates. The last refit's proof and the guard have their say before a weight changes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import asdict, replace
from itertools import batched
from pathlib import Path

import numpy as np

from nemo_rl.algorithms.advantages import ScoredSample
from nemo_rl.algorithms.base_updater import BaseUpdater
from nemo_rl.algorithms.kept_sets import kept_set_metrics
from nemo_rl.config import Config
from nemo_rl.config.import_paths import absolute
from nemo_rl.distributed.supervisor import uninterrupted
from nemo_rl.losses.mismatch import ERROR, as_metrics
from nemo_rl.losses.objective import Objective
from nemo_rl.policy.group import packing_of
from nemo_rl.policy.spec import REPLAY_COUNTS, PassResult
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.selections import REPLAYED_KEYS
from nemo_rl.records.trajectory import Floats, Sample
from nemo_rl.runtime.guard import Guard
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)

_LEAST_JUDGED = 16
COUNTS = (
    "flops",
    "num_valid_samples",
    "num_skipped_samples",
    "global_valid_seqs",
    "global_valid_toks",
    "differing_tokens",
)
_NO_UPDATE: Metrics = {"loss": 0.0, "grad_norm": 0.0} | dict.fromkeys(COUNTS, 0)
Samples = dict[int, Sample]  # those that take part in the loss, by their place in the step


class Updater(BaseUpdater):
    _epochs = 1  # passes over a step's samples
    _idle_steps = 0  # the first steps, in which the policy does not train

    def __init__(self, config: Config, workers: WorkerGroups, guard: Guard, timer: Timer) -> None:
        super().__init__(config, workers, timer)
        self.guard = guard
        self.prove: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)  # judges the last refit
        self._sampling = Sampling.of(config.policy.generation)
        self._update_size = config.policy.train_global_batch_size
        self._sample_error_limit = config.online.seq_logprob_error_threshold
        custom = config.loss_fn.custom
        self._loss_config = config.loss_fn.model_copy(update={"custom": custom and absolute(custom)})

    async def train(
        self, step: int, scored: Sequence[ScoredSample], age: int, dump_batch: Callable[[], Path]
    ) -> Metrics:
        """Ctrl-C, or the failure of an engine, waits for it: a policy cannot be saved between two of its updates."""
        self.stop_if_diverged()
        with self.timer("logprob_inference_prep"):
            await self.workers.give_to_policy()
        return await uninterrupted(self._train(step, scored, self.guard.at_age(age), dump_batch))

    async def _train(
        self, step: int, scored: Sequence[ScoredSample], guard: Guard, dump_batch: Callable[[], Path]
    ) -> Metrics:
        samples = {index: self._as_trained(entry.sample) for index, entry in enumerate(scored) if entry.sample}
        with self.timer("policy_and_reference_logprobs"):
            if samples and self._needs_old(scored):
                samples = await self._with_column("old", samples, self._sampling)
                await self._prove()
                guard.check_step(step, list(samples.values()), [s.columns["old"] for s in samples.values()])
                samples = {index: sample for index, sample in samples.items() if self._is_trusted(sample)}
            if samples and self._loss_config.reference_policy_kl_penalty:
                samples = await self._with_column("reference", samples, Sampling(self._sampling.temperature))
        if not samples:
            await self._prove()
            logger.warning("Step %d changes no weight: every response is masked.", step)
            return dict(_NO_UPDATE)

        return await self._updates(step, await self._completed(samples, scored), len(scored), guard, dump_batch)

    def pack_ahead(self, scored: Sequence[ScoredSample]) -> None:
        """Packs a coming step's pass, unless its samples have to change first."""
        change = self._needs_old(scored) or self._loss_config.reference_policy_kl_penalty or self._completes_samples
        samples = [entry.sample for entry in scored if entry.sample]
        if samples and not (change or self.config.policy.measured_kinds):
            loss, needed = self._loss(samples)
            if not (loss.needs_whole_samples and any(sample.branches for sample in needed)):
                self.workers.policy.pack_ahead(needed)

    def _needs_old(self, scored: Sequence[ScoredSample]) -> bool:
        """In a step's only update, the old log-probabilities are the current ones, and need no pass of their own."""
        return bool(len(scored) * self._epochs > self._update_size or self._sample_error_limit)

    @property
    def _completes_samples(self) -> bool:
        return bool(self.config.ppo or self.config.on_policy_distillation.enabled)

    def _as_trained(self, sample: Sample) -> Sample:
        measured = self.config.policy.measured_kinds
        return replace(sample, replay=sample.replay.without(*measured)) if measured else sample

    async def _updates(
        self, step: int, samples: Samples, count: int, guard: Guard, dump_batch: Callable[[], Path]
    ) -> Metrics:
        parts = self._batches(samples, count, self._update_size)
        self.updates_left = len(parts)
        with self.timer("policy_training"):
            return summarised([await self._update(step, part, guard, dump_batch) for part in parts])

    def _batches(self, samples: Samples, count: int, size: int) -> list[list[Sample]]:
        """The samples of each update. Those of the step's `count` that take no part still fill their places."""
        with self.timer("training_prep"):
            parts = ([samples[index] for index in update if index in samples] for update in batched(range(count), size))
            return [part for part in parts if part]

    async def _completed(self, samples: Samples, scored: Sequence[ScoredSample]) -> Samples:
        """The samples, with whatever else `_objective` reads."""
        return samples

    def _objective(self, loss: Objective) -> Objective:
        return loss

    async def _with_column(self, name: str, samples: Samples, sampling: Sampling) -> Samples:
        logprobs = await self.workers.policy.forward(list(samples.values()), sampling, reference=name == "reference")
        pairs = zip(samples.items(), logprobs, strict=True)
        return {index: sample.with_columns(**{name: column}) for (index, sample), column in pairs}

    async def _with_current(self, samples: list[Sample], loss: Objective, training: bool) -> list[Sample]:
        """A loss over whole samples needs, in each part of a split tree, the log-probabilities of the other parts."""
        packing = packing_of(self.config.policy, training, 1)
        split = [sample for sample in samples if packing.may_split(sample)] if loss.needs_whole_samples else []
        if not split:
            return samples
        columns = dict(zip(split, await self._current_columns(split), strict=True))
        unread = dict.fromkeys(columns[split[0]], 0.0)
        return [sample.with_columns(**columns.get(sample, unread)) for sample in samples]

    async def _current_columns(self, samples: list[Sample]) -> list[dict[str, Floats]]:
        return [{"current": logprobs} for logprobs in await self.workers.policy.forward(samples, self._sampling)]

    def _is_trusted(self, sample: Sample) -> bool:
        error = np.exp(np.abs(sample.columns["sampler"] - sample.columns["old"])).mean()
        return self._sample_error_limit is None or bool(error <= self._sample_error_limit)

    async def _update(self, step: int, samples: list[Sample], guard: Guard, dump_batch: Callable[[], Path]) -> Metrics:
        """The result is empty if the update is skipped."""
        loss, needed = self._loss(samples)
        needed = await self._with_current(needed, loss, training=True)
        result = await self.workers.policy.forward_backward(needed, self._sampling, loss)
        await self._judge(step, needed, result.statistics.pop(ERROR), guard)
        update = await self.apply(
            step,
            result.statistics["loss"],
            lambda: f"Its rollouts are in {dump_batch()}.",
            lambda step: self.workers.policy.step(step - self._idle_steps),
        )
        return self._statistics(result, samples, loss, asdict(update)) if update else {}

    async def _prove(self) -> None:
        """After a pass, so that the engines have had time to answer. Before the guard, whose message says less."""
        with self.timer.apart("exposed_refit_proof"):
            await self.prove()

    async def _judge(self, step: int, samples: list[Sample], mean_error: float, guard: Guard) -> None:
        await self._prove()
        if self.has_begun or guard.allows(step, mean_error):  # only a step's first update has the sampler's weights
            return
        if "old" not in samples[0].columns:
            guard.check_step(step, samples, await self.workers.policy.forward(samples, self._sampling))
        guard.check_training_pass(step, mean_error)

    def _statistics(self, result: PassResult, samples: list[Sample], loss: Objective, of_update: Metrics) -> Metrics:
        counts = {"num_valid_samples": len(samples), "num_skipped_samples": loss.skipped_samples}
        counts |= {"global_valid_seqs": len(samples), "global_valid_toks": loss.tokens}
        rerouted, replayed = (result.statistics.pop(name, 0) for name in REPLAY_COUNTS)
        replay = {"router_replay/rerouted_share": rerouted / replayed} if replayed else {}
        reselected, keys = (result.statistics.pop(name, 0) for name in REPLAYED_KEYS)
        replay |= {"indexer_replay/reselected_share": reselected / keys} if keys else {}
        replay |= kept_set_metrics(samples)
        return as_metrics(result.statistics, loss.tokens - loss.skipped_tokens) | replay | of_update | counts

    def _loss(self, samples: list[Sample]) -> tuple[Objective, list[Sample]]:
        """The loss, and the samples that need a pass. The guard always gets some to judge."""

        def tokens(samples: Iterable[Sample]) -> int:
            return sum(len(sample.columns["sampler"]) for sample in samples)

        positive = (sample for sample in samples if sample.columns["positive"])
        megatron, totals = self.config.policy.megatron_cfg, (tokens(samples), len(samples), tokens(positive))
        loss = Objective(self._loss_config, *totals, megatron.mtp_loss_scaling_factor, megatron.indexer_loss_coeff > 0)
        loss = self._objective(loss)
        idle = [own for own in samples if loss.needs_advantage and not np.count_nonzero(own.columns["advantage"])]
        skipped = set(idle[: max(0, len(samples) - _LEAST_JUDGED)])
        needed = [sample for sample in samples if sample not in skipped]
        return replace(loss, skipped_tokens=tokens(skipped), skipped_samples=len(skipped)), needed


def summarised(updates: list[Metrics]) -> Metrics:
    """The metrics of a step's updates, of which the empty ones were skipped."""
    applied = [update for update in updates if update]
    skipped = {"skipped_updates": len(updates) - len(applied)} if len(applied) < len(updates) else {}
    return (combined(applied) or _NO_UPDATE) | skipped


def combined(updates: list[Metrics]) -> Metrics:
    """Counts add up, extremes stay extremes, and the rest is averaged."""
    total = PassResult()
    for update in updates:
        total.add(PassResult(statistics=update))
    averaged = (name for name in total.statistics if name not in COUNTS and not name.endswith(("_min", "_max")))
    return total.statistics | {name: total.statistics[name] / len(updates) for name in averaged}
