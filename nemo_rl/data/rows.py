"""Rows travel in batches, as their source holds them, so that a column is checked without building every row."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import msgspec

from nemo_rl.errors import UserError

BATCH_BYTES = 32 << 10  # fetching a row reads its whole batch
MAX_ROW_CHARACTERS = 64 << 20

Row = dict[str, Any]


@dataclass
class Batch(ABC):
    prefix: str  # of a row's place, such as `train.csv:`
    numbers: Sequence[int]

    # What the format does to values.
    pads_with_nulls = False
    has_decimal_commas = False

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, index: int) -> str:
        return f"{self.prefix}{self.numbers[index]}"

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
        """It is several times as fast as pickling the cells."""
        return _unpacked, (msgspec.msgpack.encode([getattr(self, field.name) for field in fields(self)]),)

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


def _unpacked(packed: bytes) -> Cells:
    return Cells(*msgspec.msgpack.decode(packed))


def between(batches: Iterable[Batch], start: int, stop: int) -> Iterator[Batch]:
    """Nothing is read beyond `stop`."""
    for batch in batches:
        if wanted := range(max(0, start), min(stop, len(batch))):
            yield batch if len(wanted) == len(batch) else batch.take(wanted)
        start, stop = start - len(batch), stop - len(batch)
        if stop <= 0:
            return


def folded(name: str) -> str:
    return name.strip().casefold()


def find_column(wanted: Iterable[str], names: Sequence[str]) -> str | None:
    """The first wanted one that is there. An exact name wins over one in another case, or with spaces around it."""
    for name in wanted:
        if name in names:
            return name
        if found := next((own for own in names if folded(own) == folded(name)), None):
            return found
    return None


def no_prompt_column(place: str, wanted: Sequence[str], names: Sequence[str]) -> UserError:
    return UserError(
        f"{place}: there is no column {wanted[0]}, only {some(names, 10) or 'none'}.\n"
        "  Name the prompt's column with the data set's input_key."
    )


def too_large(place: str) -> UserError:
    return UserError(f"{place}: a row has over {MAX_ROW_CHARACTERS >> 20} Mi characters.\n  Shorten or remove it.")


def some(items: Sequence[str], most: int = 5) -> str:
    shown = (item if item.isprintable() else repr(item) for item in items[:most])
    return ", ".join(f"{item:.200}" for item in shown) + (", ..." if len(items) > most else "")
