"""A step's rollouts as one Parquet file, a row for each trajectory. docs/mismatch.md describes the format."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nemo_rl.errors import UserError
from nemo_rl.files import writing_whole
from nemo_rl.records.trajectory import Floats, Trajectory

FORMAT_VERSION = 1
_KEY, _ROWS_AT_ONCE = b"nemo_rl.rollouts", 64
_ARRAYS = {"prompt": np.int32, "response": np.int32, "written": np.bool_, "logprobs": np.float32, "versions": np.int32}
_SCORES = ("trainer_logprobs", "replayed_logprobs")
_SCHEMA = pa.schema(
    {"group": pa.int64(), "trained": pa.bool_(), "messages": pa.string(), "text": pa.string()}
    | {"finish_reason": pa.string(), "reward": pa.float64(), "components": pa.map_(pa.string(), pa.float64())}
    | {name: pa.list_(pa.from_numpy_dtype(dtype)) for name, dtype in _ARRAYS.items()}
    | {"routes": pa.list_(pa.uint16())}
    | dict.fromkeys(_SCORES, pa.list_(pa.float32()))
)


@dataclass(frozen=True)
class DumpHeader:
    step: int
    model_name: str
    sampling: dict[str, Any]
    index_topk: int | None
    route_shape: list[int] | None  # of a token's routes
    rounds: int
    dropped_prompts: int
    prompts_drawn: int  # by the run so far
    token_texts: dict[str, str]  # of the ids in the responses


@dataclass(frozen=True)
class DumpRow:
    trajectory: Trajectory
    messages: list[dict[str, Any]]
    trained: bool  # dynamic sampling did not pass its group over
    trainer_logprobs: Floats | None = None  # before the step's update, with the trainer's own routing
    replayed_logprobs: Floats | None = None  # the same with the engine's


def dump_path(folder: str | Path, step: int) -> Path:
    return Path(folder).expanduser() / f"step_{step}.parquet"


def dumped_steps(folder: str | Path) -> list[int]:
    numbers = (path.stem.removeprefix("step_") for path in Path(folder).expanduser().glob("step_*.parquet"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def write_dump(path: Path, header: DumpHeader, rows: Sequence[DumpRow]) -> None:
    """It appears only once it is whole."""
    schema = _SCHEMA.with_metadata({_KEY: json.dumps({"format_version": FORMAT_VERSION, **asdict(header)})})
    with (
        writing_whole(path) as file,
        pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        for part in batched(rows, _ROWS_AT_ONCE):
            writer.write_table(pa.Table.from_pylist(list(map(_as_cells, part)), schema))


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
            return header, [row for part in file.iter_batches(_ROWS_AT_ONCE) for row in _as_rows(part, header)]
    except (OSError, ValueError, TypeError, KeyError, pa.ArrowException) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"{path} cannot be read as a rollout dump: {cause}\n  Copy it again, or name another."
        ) from None


def _as_cells(row: DumpRow) -> dict[str, Any]:
    own = row.trajectory
    cells = {"messages": json.dumps(row.messages, default=str), "components": list(own.components.items())}
    routes = None if own.routed_experts is None else own.routed_experts.ravel().astype(np.uint16)
    return vars(row) | vars(own) | cells | {"routes": routes, "written": own.loss_mask}


def _as_rows(part: pa.RecordBatch, header: DumpHeader) -> Iterator[DumpRow]:
    def array(name: str, index: int) -> Any:
        values = part[name][index].values
        return None if values is None else values.to_numpy(zero_copy_only=False, writable=True)

    plain = part.drop_columns([*_ARRAYS, *_SCORES, "routes"]).to_pylist()
    for index, cells in enumerate(plain):
        arrays, routed_experts = {name: array(name, index) for name in _ARRAYS}, array("routes", index)
        lengths = {len(own) for own in map(arrays.get, ("logprobs", "versions")) if own is not None}
        if len(arrays["written"]) != len(arrays["response"]) or lengths != {arrays["written"].sum()}:
            raise ValueError(f"in group {cells['group']}, the lengths of a response's columns disagree")
        if routed_experts is not None:
            routed_experts = routed_experts.reshape(
                len(arrays["prompt"]) + len(arrays["response"]) - 1, *header.route_shape or ()
            )
        messages, trained, components = json.loads(cells.pop("messages")), cells.pop("trained"), cells.pop("components")
        arrays["loss_mask"] = arrays.pop("written")
        trajectory = Trajectory(**arrays, **cells, components=dict(components), routed_experts=routed_experts)
        yield DumpRow(trajectory, messages, trained, *(array(name, index) for name in _SCORES))
