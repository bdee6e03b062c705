"""Keeping a step's rollouts, and training on rollouts that were kept."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.data.examples import Example
from nemo_rl.data.prompts import Prompt
from nemo_rl.models.architecture import Architecture
from nemo_rl.records.dump import DumpHeader, DumpRow, dump_path, dumped_steps, read_dump, sampling_to_json, write_dump
from nemo_rl.records.sampling import Sampling
from nemo_rl.rollout.batches import RolloutBatch
from nemo_rl.rollout.dumped_replay import check_replay
from nemo_rl.rollout.inputs import Inputs
from nemo_rl.rollout.rollouts import Group
from nemo_rl.tracking.tracker import new_launch_folder

logger = logging.getLogger(__name__)

_READ_DIR = "grpo.rollout_dumps.read_dir"


@dataclass(frozen=True)
class DumpWriter:
    config: Config
    model: Architecture
    inputs: Inputs

    def continue_after(self, step: int) -> None:
        """Dumps of later steps are of a run that this one replaces. They move aside."""
        folder = self.config.online.rollout_dumps.write_dir
        if folder and (later := [number for number in dumped_steps(folder) if number > step]):
            aside = new_launch_folder(Path(folder).expanduser(), "earlier")
            for number in later:
                dump_path(folder, number).rename(dump_path(aside, number))
            logger.info("%d earlier dump(s) moved to %s.", len(later), aside)

    def write(
        self,
        folder: str | Path,
        step: int,
        batch: RolloutBatch,
        rows: Sequence[DumpRow],
        breakdown: dict[str, Any] | None = None,
    ) -> Path:
        routed_experts = next((ids for row in rows if (ids := row.trajectory.replay.routed_experts) is not None), None)
        indexer = self.model.indexer
        tokens = np.unique(np.concatenate([row.trajectory.response for row in rows])).tolist()
        header = DumpHeader(
            step,
            self.config.settings()["policy"]["model_name"],
            sampling_to_json(Sampling.of(self.config.policy.generation)),
            indexer.top_k if indexer else None,
            None if routed_experts is None else list(routed_experts.shape[1:]),
            batch.rounds,
            batch.dropped_prompts,
            batch.prompts_drawn,
            dict(zip(map(str, tokens), self.inputs.tokenizer.hf.batch_decode([[t] for t in tokens]), strict=True)),
            breakdown,
        )
        write_dump(dump_path(folder, step), header, rows)
        return dump_path(folder, step)


def rows_of(batch: RolloutBatch) -> list[DumpRow]:
    trained = {group.prompt.serial for group in batch.groups}
    return [
        DumpRow(trajectory, group.prompt.example.messages, group.prompt.serial in trained)
        for group in batch.generated
        for trajectory in group.trajectories
    ]


class DumpedBatches:
    """Reads batches from dumps, in place of `Batches` in a run without engines."""

    def __init__(self, config: Config, model: Architecture, first_step: int) -> None:
        """Reads the last dump, so that one of another kind is refused before any worker starts."""
        self._config, self._model = config, model
        self._folder, self._step = str(config.online.rollout_dumps.read_dir), first_step - 1
        if not (steps := dumped_steps(self._folder)):
            raise refuse(_READ_DIR, f"{self._folder} holds no step_N.parquet.", "Name a run's write_dir.")
        if (gap := next(step for step in count(first_step) if step not in steps)) < steps[-1]:
            raise refuse(_READ_DIR, f"{self._folder} has later dumps, and none of step {gap}.", "Bring it there.")
        self._last = steps[-1]
        _, rows = self._read(self._last)
        if "kept_sets" in config.policy.replay_kinds and not any(row.trajectory.replay.kept_sets for row in rows):
            logger.warning("The dumps hold no kept sets, so the trainer applies top-k and top-p to its own logits.")
        # The guard can judge only rollouts of the trainer's weights. A generate-only run's are all of step 0.
        newest = max(int(row.trajectory.versions.max(initial=0)) for row in rows)
        self.last_fresh_step = 1 + newest + config.asynchrony.max_age
        if self.last_fresh_step < self._last:
            logger.warning("After step %d the dumps are off-policy, and the guard is off.", self.last_fresh_step)

    @property
    def exhausted(self) -> bool:
        return self._step >= self._last

    async def next(self, step: int) -> RolloutBatch:
        self._step = step
        if step > self._last:
            logger.warning("The dumps end at step %d, so the run ends.", self._last)
            return RolloutBatch([], [], 0, 0, 0)
        header, rows = self._read(step)
        groups = [list(group) for _, group in groupby(rows, lambda row: row.trajectory.group)]
        generated = [self._group(group, step) for group in groups]
        trained = [group for group, (first, *_) in zip(generated, groups, strict=True) if first.trained]
        return RolloutBatch(trained, generated, header.rounds, header.dropped_prompts, header.prompts_drawn)

    async def upcoming(self) -> None:
        """No dump is read ahead of its step."""

    def _group(self, rows: list[DumpRow], step: int) -> Group:
        first, kinds = rows[0].trajectory, self._config.policy.replay_kinds
        example = Example(rows[0].messages, None, {}, str(dump_path(self._folder, step)), "")
        trajectories = [replace(row.trajectory, replay=row.trajectory.replay.only(kinds)) for row in rows]
        return Group(Prompt(example, first.prompt, first.group), trajectories)

    def _read(self, step: int) -> tuple[DumpHeader, list[DumpRow]]:
        path, policy, model = dump_path(self._folder, step), self._config.policy, self._model
        header, rows = read_dump(path)
        if header.sampling != sampling_to_json(Sampling.of(policy.generation)):
            raise refuse(_READ_DIR, f"{path} was sampled with {header.sampling}.", "Set policy.generation to that.")
        largest = max(max(t.prompt.max(), t.response.max(initial=0)) for t in (row.trajectory for row in rows))
        if largest >= model.vocab_size:
            raise refuse(
                _READ_DIR, f"{path} holds token {largest}, which the model lacks.", f"Use {header.model_name}."
            )
        longest = max(int(row.positions.max()) + 1 for row in rows)
        if longest > policy.max_total_sequence_length:
            raise refuse("policy.max_total_sequence_length", f"{path} has a sequence of {longest} tokens.", "Raise it.")
        check_replay(path, header, list(filter(_has_response, rows)), policy, model)
        return header, rows


def _has_response(row: DumpRow) -> bool:
    """An agent may fail before its first call."""
    return len(row.trajectory.response) > 0
