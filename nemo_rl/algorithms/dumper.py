"""Dumping a step: every one if the recipe says so, and the one that the guard stops."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_rl.algorithms.mismatch.meter import MismatchMeter
from nemo_rl.distributed.supervisor import uninterrupted
from nemo_rl.errors import RunError
from nemo_rl.records.dump import DumpRow
from nemo_rl.records.replay import ReplayKind
from nemo_rl.records.sampling import Sampling
from nemo_rl.rollout.batches import RolloutBatch
from nemo_rl.rollout.dumps import DumpWriter, rows_of
from nemo_rl.runtime.guard import Mismatch
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.timer import Timer

_OTHER_WEIGHTS = "These weights are no longer those of the run that wrote the dumps."


@dataclass(frozen=True)
class Dumper:
    writer: DumpWriter
    workers: WorkerGroups
    mismatch: MismatchMeter
    log_folder: Path
    timer: Timer

    @asynccontextmanager
    async def dumping_if_needed(self, step: int, batch: RolloutBatch) -> AsyncIterator[None]:
        """Surrounds a step's update. If the guard stops it, the step is dumped while its weights are still there."""
        settings, path = self.writer.config.online.rollout_dumps, None
        if settings.write_dir and settings.with_trainer_logprobs:
            path = await self._dump_scored(settings.write_dir, step, batch)
        elif settings.write_dir:
            with self.timer("rollout_dump"):
                self.writer.write(settings.write_dir, step, batch, rows_of(batch))
        try:
            yield
        except Mismatch as error:
            path = path or await self._dump_scored(self.log_folder, step, batch)
            remedy = _OTHER_WEIGHTS if settings.read_dir else "The engine is not sampling from the policy."
            key = "max_logprob_error"
            if not settings.read_dir and (age := batch.age(step)):
                remedy = f"The policy has moved far in the {age} step(s) since they were sampled."
                key = "max_drift_per_step"
            raise RunError(
                f"{error}\n  {remedy} If that is meant, raise policy.generation.guard.{key}.\n"
                f"  To see where they differ: nemo-rl diagnose {path}"
            ) from None

    def dump(self, step: int, batch: RolloutBatch) -> Path:
        return self.writer.write(self.log_folder, step, batch, rows_of(batch))

    async def _dump_scored(self, folder: str | Path, step: int, batch: RolloutBatch) -> Path:
        causes = breakdown.model_dump() if (breakdown := await self.mismatch.measure(step, batch)) else None
        with self.timer("rollout_dump"):
            return self.writer.write(folder, step, batch, await self._scored(batch), causes)

    async def _scored(self, batch: RolloutBatch) -> list[DumpRow]:
        await self.workers.give_to_policy()
        rows, config = rows_of(batch), self.writer.config.policy
        chosen = {index: row.sample for index, row in enumerate(rows) if row.trained and len(row.trajectory.response)}
        if not chosen:
            return rows
        samples = [replace(own, replay=own.replay.without(*config.measured_kinds)) for own in chosen.values()]
        needed: list[ReplayKind] = ["kept_sets"] if config.generation.exact else []  # its head has no cut of its own
        columns = {"trainer_logprobs": [replace(sample, replay=sample.replay.only(needed)) for sample in samples]}
        columns |= {"replayed_logprobs": samples} if samples[0].replay.without(*needed).kinds else {}
        for name, inputs in columns.items():
            scores = await uninterrupted(self.workers.policy.forward(inputs, Sampling.of(config.generation)))
            for index, logprobs in zip(chosen, scores, strict=True):
                rows[index] = replace(rows[index], **{name: logprobs})  # type: ignore[arg-type]
        return rows
