"""Rows under a header, as in CSV. Every cell is text."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat, zip_longest
from operator import attrgetter, itemgetter
from typing import TextIO

from nemo_rl.data.rows import (
    BATCH_BYTES,
    MAX_ROW_CHARACTERS,
    Batch,
    Cells,
    find_column,
    folded,
    no_prompt_column,
    some,
    whole_lines,
)
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

HEADER_WITHIN = 50  # lines
_SEPARATORS = ",;\t|"


def read_csv(opened: Callable[[], TextIO], label: str, prompt_columns: Sequence[str]) -> Iterator[Batch]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with opened() as file:
        start = file.read(1 << 20).split("\n")
    declared = re.match(r'"?sep=(.)', start[0])
    readings = [
        (header_score(number, cells, prompt_columns), number, separator)
        for number, line in enumerate(start[:HEADER_WITHIN])
        for separator in (declared[1] if declared else _SEPARATORS)
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    _, above, separator = max(readings, key=itemgetter(0))
    warn_above_header(start[bool(declared) : above], label)
    is_spaced = f"{separator} " in start[above] or _cells(start, separator, True) != _cells(start, separator, False)

    with opened() as file:
        blocks = (io.StringIO(text) for _, text in whole_lines(file, label))
        lines = chain(["\n"] * above, islice(chain.from_iterable(blocks), above, None))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
        try:
            lines_before = map(attrgetter("line_num"), repeat(reader))  # a row of several lines goes by its first
            rows = ((cells, before + 1) for before, cells in zip(lines_before, reader, strict=False))
            yield from read_table(
                islice(rows, above, None), f"{label}:", prompt_columns, decimal_commas=separator == ";"
            )
        except csv.Error as error:
            remedy = "Quote a cell that holds a separator or a quote, and double the quotes in it."
            raise _invalid(f"{label}:{reader.line_num}", str(error), remedy) from None


def header_score(number: int, cells: list[str], prompt_columns: Sequence[str]) -> tuple[int, ...]:
    """The first line that names the prompt's column and, unlike a title, has several cells scores highest."""
    filled = sum(bool(cell.strip(_SEPARATORS + " ")) for cell in cells)
    return find_column(prompt_columns, cells) is not None, min(filled, 2), -number, len(cells)


def _cells(lines: list[str], separator: str, skips_spaces: bool) -> list[str]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=skips_spaces)
    return [cell.strip() for cells in rows for cell in cells]


def warn_above_header(lines: Iterable[str], label: str) -> None:
    if filled := [text for line in lines if (text := line.strip(_SEPARATORS + ' "'))]:
        logger.warning("%s: what stands above the header is not read: %s", label, some(filled))


def _invalid(place: str, cause: str, remedy: str) -> UserError:
    return UserError(f"{place}: not a valid table: {cause}.\n  {remedy}")


def read_table(
    rows: Iterator[tuple[list[str], int]], prefix: str, prompt_columns: Sequence[str], decimal_commas: bool = False
) -> Iterator[Batch]:
    written, number = next(rows, ([], 0))
    header = [name.strip() for name in written]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise _invalid(f"{prefix}{number}", f"two columns are called {min(repeated)}", "Rename one of them.")
    if find_column(prompt_columns, header) is None:
        if any(header):
            raise no_prompt_column(f"{prefix}{number}", prompt_columns, [*filter(None, header)])
        return
    # Nameless columns in front are an index, such as pandas writes, and keep the names that it gives them.
    front = next(position for position, name in enumerate(header) if name)
    header[:front] = [f"Unnamed: {position}" for position in range(front)]
    names, words = [*filter(None, header)], _words(written)
    width = len(names) if all(header[: len(names)]) else None

    count = 1  # the rows of a batch; it grows until a batch has about BATCH_BYTES
    while part := list(islice(rows, count)):
        cells, numbers = map(list, zip(*part, strict=True))
        texts = list(map("".join, cells))
        text = "".join(texts).casefold()
        count = max(1, min(2 * count, len(part) * BATCH_BYTES // (len(text) + len(part))))
        if set(map(len, cells)) != {width} or not all(map(str.strip, texts)) or all(word in text for word in words):
            kept = [(row, number) for row, number in part if _is_a_row(row, words, f"{prefix}{number}")]
            cells = [row if len(row) == width else _fitted(row, header, f"{prefix}{number}") for row, number in kept]
            numbers = [number for _, number in kept]
        if cells:
            yield Cells(prefix, numbers, names, cells, decimal_commas)


def _is_a_row(cells: list[str], header: list[str], place: str) -> bool:
    """Whether the cells are data: not blank, and not the header of a file that was appended."""
    words = _words(cells)
    if words != header and sorted(words) == sorted(header):
        raise _invalid(place, "a second header has another order", "Give the rows one order.")
    return words != header and any(map(str.strip, cells))


def _fitted(cells: list[str], header: list[str], place: str) -> list[str]:
    """A cell for each column that has a name."""
    pairs = list(zip_longest(header, cells, fillvalue=""))
    for position, (name, cell) in enumerate(pairs, start=1):
        if not name and cell.strip():
            cause = f"cell {position}, {cell!r:.40}, is under no column's name"
            raise _invalid(place, cause, "Name that column, or quote a cell that holds a separator.")
    return [cell for name, cell in pairs if name]


def _words(cells: list[str]) -> list[str]:
    return [word for cell in cells if (word := folded(cell.strip('\ufeff "')))]
