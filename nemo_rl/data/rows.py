"""Batches of rows, kept in their source's format, so that a column can be checked without building every row."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol, Self, TextIO

import msgspec

from nemo_rl.errors import UserError

BATCH_BYTES = 32 << 10  # fetching a row reads its whole batch
MAX_ROW_CHARACTERS = 64 << 20

Row = dict[str, Any]


class Placed(Protocol):
    @property
    def place(self) -> str:
        """The file and line."""


@dataclass
class Batch(ABC):
    prefix: str  # with a row's number, it makes the row's place in messages, such as `train.csv:7`
    numbers: Sequence[int]

    # What the format does to values.
    pads_with_nulls = False
    has_decimal_commas = False

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, index: int) -> str:
        return f"{self.prefix}{self.numbers[index]}"

    def rows(self) -> list[Row]:
        names = self.names
        return [dict(zip(names, values, strict=True)) for values in zip(*map(self.column, names), strict=True)]

    @property
    @abstractmethod
    def names(self) -> Sequence[str]: ...

    @abstractmethod
    def column(self, name: str) -> list[Any]: ...

    @abstractmethod
    def row(self, index: int) -> Row: ...

    @abstractmethod
    def take(self, indices: Sequence[int]) -> Self: ...


@dataclass
class Cells(Batch):
    """Rows of text under one header."""

    header: Sequence[str]
    cells: list[list[str]]
    has_decimal_commas: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """MessagePack is several times as fast as pickling the cells."""
        return _unpickled, (msgspec.msgpack.encode([getattr(self, field.name) for field in fields(self)]),)

    @property
    def names(self) -> Sequence[str]:
        return self.header

    def column(self, name: str) -> list[Any]:
        position = self.header.index(name)
        return [cells[position] for cells in self.cells]

    def row(self, index: int) -> Row:
        return dict(zip(self.header, self.cells[index], strict=True))

    def take(self, indices: Sequence[int]) -> Self:
        return replace(self, numbers=[self.numbers[n] for n in indices], cells=[self.cells[n] for n in indices])


def _unpickled(packed: bytes) -> Cells:
    return Cells(*msgspec.msgpack.decode(packed))


def between(batches: Iterable[Batch], start: int, stop: int) -> Iterator[Batch]:
    """The rows from `start` to `stop`. Nothing beyond them is read."""
    for batch in batches:
        if wanted := range(max(0, start), min(stop, len(batch))):
            yield batch if len(wanted) == len(batch) else batch.take(wanted)
        start, stop = start - len(batch), stop - len(batch)
        if stop <= 0:
            return


def whole_lines(file: TextIO, label: str) -> Iterator[tuple[int, str]]:
    """Blocks of about `BATCH_BYTES` that end where a line does, each with the number of its first line."""
    first = 1
    while start := file.read(BATCH_BYTES):
        text = start + file.readline(MAX_ROW_CHARACTERS)
        if len(text.removesuffix("\n").rpartition("\n")[2]) >= MAX_ROW_CHARACTERS:
            raise too_large(f"{label}:{first + start.count('\n')}")
        yield first, text
        first += text.count("\n")


def folded(name: str) -> str:
    return name.strip().casefold()


def find_column(wanted: Iterable[str], names: Sequence[str]) -> str | None:
    """The first wanted name that is there. An exact match wins over one in another case or with spaces around it."""
    for name in wanted:
        if name in names:
            return name
        if found := next((other for other in names if folded(other) == folded(name)), None):
            return found
    return None


def find_field(name: str, names: Sequence[str]) -> tuple[str, str] | None:
    """The column, and the field in it, that a name such as `answer` or `reward_model.ground_truth` means."""
    readings = (name, "", ""), name.partition(".")
    return next(((column, field) for own, _, field in readings if (column := find_column([own], names))), None)


def value_in(value: Any, field: str) -> Any:
    for name in filter(None, field.split(".")):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def no_prompt_column(place: str, wanted: Sequence[str], names: Sequence[str]) -> UserError:
    return UserError(
        f"{place}: there is no column {wanted[0]}, only {some(names, 10) or 'none'}.\n"
        "  Name the prompt's column with the data set's input_key, or in its prompt template."
    )


def too_large(place: str) -> UserError:
    return UserError(f"{place}: a row has over {MAX_ROW_CHARACTERS >> 20} Mi characters.\n  Shorten or remove it.")


def some(items: Sequence[str], most: int = 5) -> str:
    shown = (item if item.isprintable() else repr(item) for item in items[:most])
    return ", ".join(f"{item:.200}" for item in shown) + (", ..." if len(items) > most else "")
