"""A step's rollouts as one Parquet file, a row for each trajectory. docs/generation.md describes the format."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import batched, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic

from nemo_rl.errors import UserError
from nemo_rl.files import writing_whole
from nemo_rl.records.branches import positions_of, runs_of
from nemo_rl.records.dump_replay import replay_cells, replay_of
from nemo_rl.records.replay import NO_REPLAY, Replay
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Branch, Floats, Sample, Trajectory

FORMAT_VERSION = 3
_KEY = b"nemo_rl.rollouts"  # the header's key in the schema's metadata
_ROWS_AT_ONCE = 64
_ROWS_WITH_SELECTIONS = 4  # at once, since one may take 100 MB
_SINCE_3 = ("kept_tokens", "kept_sizes", "selections")
_SCHEMA = pa.schema(
    {"group": pa.int64(), "trained": pa.bool_(), "messages": pa.string(), "text": pa.string()}
    | {"finish_reason": pa.string(), "reward": pa.float64(), "components": pa.map_(pa.string(), pa.float64())}
    | {"prompt": pa.list_(pa.int32()), "response": pa.list_(pa.int32()), "written": pa.list_(pa.bool_())}
    | {"logprobs": pa.list_(pa.float32()), "versions": pa.list_(pa.int32()), "routes": pa.list_(pa.uint16())}
    | {"trainer_logprobs": pa.list_(pa.float32()), "replayed_logprobs": pa.list_(pa.float32())}
    | {"branches": pa.list_(pa.struct({"start": pa.int64(), "parent": pa.int64(), "reason": pa.string()}))}  # since 2
    | {"counts": pa.map_(pa.string(), pa.int64())}  # since 2
    | {"kept_tokens": pa.list_(pa.int32()), "kept_sizes": pa.list_(pa.int32())}  # since 3
    | {"selections": pa.list_(pa.large_binary())}  # since 3
)


@pydantic.dataclasses.dataclass(frozen=True, config={"extra": "forbid"})
class DumpHeader:
    """The stored format of a dump's header."""

    step: int
    model_name: str
    sampling: dict[str, Any]  # from `sampling_to_json`
    index_topk: int | None
    route_shape: list[int] | None  # the shape of one token's routed experts
    rounds: int
    dropped_prompts: int
    prompts_drawn: int  # by the run so far
    token_texts: dict[str, str]  # by id, for the tokens in the responses
    breakdown: dict[str, Any] | None = None  # since 3: the mismatch by cause, as tracking/breakdown.py stores it


@dataclass(frozen=True)
class DumpRow:
    trajectory: Trajectory
    messages: list[dict[str, Any]]
    trained: bool  # False if dynamic sampling filtered its group out
    trainer_logprobs: Floats | None = None  # before the step's update, with nothing replayed
    replayed_logprobs: Floats | None = None  # the same, with all the choices that the engine recorded

    @property
    def sample(self) -> Sample:
        t = self.trajectory
        return Sample(t.prompt, t.response, t.loss_mask, replay=t.replay, branches=t.branches)

    @property
    def positions(self) -> np.ndarray:
        """For each token of prompt and response, the number of tokens before it on its path."""
        return positions_of(runs_of(self.sample))


def sampling_to_json(sampling: Sampling) -> dict[str, Any]:
    return {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}


def dump_path(folder: str | Path, step: int) -> Path:
    return Path(folder).expanduser() / f"step_{step}.parquet"


def dumped_steps(folder: str | Path) -> list[int]:
    numbers = (path.stem.removeprefix("step_") for path in Path(folder).expanduser().glob("step_*.parquet"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def write_dump(path: Path, header: DumpHeader, rows: Sequence[DumpRow]) -> None:
    schema = _SCHEMA.with_metadata({_KEY: json.dumps({"format_version": FORMAT_VERSION, **asdict(header)})})
    with (
        writing_whole(path) as file,
        pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        is_large = any("selections" in row.trajectory.replay.kinds for row in rows)
        cells = map(_as_cells, rows, [NO_REPLAY, *(row.trajectory.replay for row in rows)])
        for part in batched(cells, _ROWS_WITH_SELECTIONS if is_large else _ROWS_AT_ONCE):
            writer.write_table(pa.Table.from_pylist(list(part), schema))


def read_dump(path: Path) -> tuple[DumpHeader, list[DumpRow]]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            if _KEY not in (file.schema_arrow.metadata or {}):
                raise UserError(f"{path} is not a rollout dump.\n  Name a file that grpo.rollout_dumps wrote.")
            fields = json.loads(file.schema_arrow.metadata[_KEY])
            if (version := fields.pop("format_version")) > FORMAT_VERSION:
                raise UserError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}.\n  Upgrade.")
            if not file.metadata.num_rows:
                raise ValueError("it holds no rollouts")
            header = DumpHeader(**fields)
            rows: list[DumpRow] = []
            for part in file.iter_batches(min(_ROWS_AT_ONCE, file.metadata.row_group(0).num_rows)):
                for index in range(len(part)):
                    rows.append(
                        _as_row(part, index, header, version, rows[-1].trajectory.replay if rows else NO_REPLAY)
                    )
            return header, rows
    except (OSError, ValueError, TypeError, KeyError, pa.ArrowException) as error:
        cause = f"{path} cannot be read as a rollout dump: {str(error).strip().splitlines()[0]}"
        raise UserError(f"{cause}\n  Copy it again, or name another.") from None


def _as_cells(row: DumpRow, previous: Replay) -> dict[str, Any]:
    t = row.trajectory
    return (
        {"group": t.group, "trained": row.trained, "messages": json.dumps(row.messages, default=str), "text": t.text}
        | {"finish_reason": t.finish_reason, "reward": t.reward, "components": list(t.components.items())}
        | {"prompt": t.prompt, "response": t.response, "written": t.loss_mask}
        | {"logprobs": t.logprobs, "versions": t.versions}
        | replay_cells(t.replay, previous)
        | {"trainer_logprobs": row.trainer_logprobs, "replayed_logprobs": row.replayed_logprobs}
        | {"branches": list(map(asdict, t.branches)), "counts": list(t.counts.items())}
    )


def _as_row(part: pa.RecordBatch, index: int, header: DumpHeader, version: int, previous: Replay) -> DumpRow:
    def cell(name: str) -> Any:
        if version < 3 and name in _SINCE_3:
            return None
        value = part[name][index]
        if value.is_valid and pa.types.is_list(value.type):
            return value.values.to_numpy(zero_copy_only=False, writable=True)
        return value.as_py()

    prompt, response = cell("prompt"), cell("response")
    loss_mask, logprobs, versions = cell("written"), cell("logprobs"), cell("versions")
    if len(loss_mask) != len(response) or not len(logprobs) == len(versions) == loss_mask.sum():
        raise ValueError(f"in group {cell('group')}, the lengths of a response's columns disagree")
    stored, counts = (part[name][index].as_py() if version > 1 else () for name in ("branches", "counts"))
    branches = tuple(Branch(**branch) for branch in stored)
    starts = [len(prompt) - 1, *(branch.start for branch in branches), len(prompt) + len(response)]
    if any(a >= b for a, b in pairwise(starts)) or not all(-1 <= branch.parent < branch.start for branch in branches):
        raise ValueError(f"in group {cell('group')}, a response's branches do not form a tree")
    trajectory = Trajectory(
        prompt=prompt,
        response=response,
        loss_mask=loss_mask,
        logprobs=logprobs,
        versions=versions,
        finish_reason=cell("finish_reason"),
        group=cell("group"),
        text=cell("text"),
        reward=cell("reward"),
        components=dict(cell("components")),
        replay=replay_of(cell, len(prompt) + len(response) - 1, response[loss_mask], header.route_shape, previous),
        counts=dict(counts),
        branches=branches,
    )
    messages = json.loads(cell("messages"))
    return DumpRow(trajectory, messages, cell("trained"), cell("trainer_logprobs"), cell("replayed_logprobs"))
