"""Rows in Arrow's columnar format, as Parquet and the `datasets` library give them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet

from nemo_rl.data.json_rows import flaw_in
from nemo_rl.data.rows import BATCH_BYTES, Batch, Row
from nemo_rl.errors import UserError

_READ_BYTES = 4 << 20


@dataclass
class ArrowRows(Batch):
    columns: pa.RecordBatch

    pads_with_nulls = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling a slice would store all that it was cut from."""
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), self.columns.schema) as writer:
            writer.write_batch(self.columns)
        return _unpickled, (self.prefix, self.numbers, sink.getvalue().to_pybytes())

    @property
    def names(self) -> Sequence[str]:
        return list(self.columns.schema.names)

    def column(self, name: str) -> list[Any]:
        return _values(self.columns[name])

    def row(self, index: int) -> Row:
        return {name: _values(self.columns[name].slice(index, 1))[0] for name in self.names}

    def take(self, indices: Sequence[int]) -> Self:
        columns = self.columns.take(pa.array(indices, pa.int64()))
        return replace(self, numbers=[self.numbers[n] for n in indices], columns=columns)


def _unpickled(prefix: str, numbers: Sequence[int], stream: bytes) -> ArrowRows:
    return ArrowRows(prefix, numbers, pa.ipc.open_stream(stream).read_next_batch())


def read_parquet(path: Path, label: str) -> Iterator[Batch]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            widest = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
            rows = max(1, min(8192, _READ_BYTES // (widest + 1)))
            yield from from_arrow(file.iter_batches(rows, use_threads=False), label)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{label}: not a valid Parquet file: {error}\n  Write it again.") from None


def from_arrow(parts: Iterable[pa.RecordBatch], label: str) -> Iterator[Batch]:
    first = 1
    for part in parts:
        if len(set(names := part.schema.names)) < len(names):
            raise UserError(f"{label}: two columns are called {max(names, key=names.count)}.\n  Rename one of them.")
        for name, column in zip(names, part.columns, strict=True):
            if flaw := _flaw_in(column):
                place = f"{label}, rows {first} to {first + len(part) - 1}"
                raise UserError(f"{place}: the column {name} cannot be read: {flaw}.\n  Mend or remove it.")
        part = pa.RecordBatch.from_arrays(list(map(_with_exact_floats, part.columns)), names)
        step = max(1, len(part) * BATCH_BYTES // max(1, part.nbytes))
        for start in range(0, len(part), step):
            columns = part.slice(start, step)
            yield ArrowRows(f"{label}, row ", range(first + start, first + start + len(columns)), columns)
        first += len(part)


def _flaw_in(column: pa.Array) -> str | None:
    """What would fail when its row is used: text that is not UTF-8, bad JSON, or a date that Python cannot hold."""
    try:
        column.validate(full=True)
        return flaw_in(_values(column)) if re.search(r"timestamp\[|date\d+\[|arrow\.json", str(column.type)) else None
    except (ValueError, OverflowError, RecursionError) as error:
        return str(error)


def _with_exact_floats(column: pa.Array) -> pa.Array:
    """Widens a float32 through its shortest decimal form, or 1234.56 would become 1234.56005859375."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if (as_text := _with_float32_as(pa.string(), column.type)) == column.type:
        return column
    return column.cast(as_text).cast(_with_float32_as(pa.float64(), column.type))


def _with_float32_as(other: pa.DataType, kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_float32_as(other, field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_with_float32_as(other, kind.value_type)))
    return other if pa.types.is_float32(kind) else kind


def _values(column: pa.Array) -> list[Any]:
    values, described = column.to_pylist(), str(column.type)
    needs_decoding = "arrow.json" in described or "map<" in described
    return [_decoded(value, column.type) for value in values] if needs_decoding else values


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives a map as pairs, and a value of its JSON type, which `datasets` uses for mixed values, as text."""
    if value is None:
        return None
    if isinstance(kind, pa.BaseExtensionType):
        return json.loads(value) if kind.extension_name == "arrow.json" else value
    if pa.types.is_map(kind):
        return {key: _decoded(item, kind.item_type) for key, item in value}
    if pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    return [_decoded(item, kind.value_type) for item in value] if isinstance(value, list) else value
