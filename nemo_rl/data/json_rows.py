"""Rows in JSON: one a line, a list of them, or an object that holds such a list."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TextIO

import msgspec

from nemo_rl.data.json_cursor import MAX_DEPTH, TOO_DEEP, JsonCursor, invalid_json
from nemo_rl.data.rows import BATCH_BYTES, Batch, Row, find_column, some, whole_lines
from nemo_rl.errors import UserError

_fast_decode = msgspec.json.Decoder(dict).decode


@dataclass
class JsonRows(Batch):
    texts: list[str]

    @cached_property
    def _rows(self) -> list[Row]:
        brackets = (text.count("[") + text.count("{") for text in self.texts)  # they bound the depth
        if max(map(len, self.texts)) <= 2 * MAX_DEPTH or max(brackets) <= MAX_DEPTH:
            with suppress(ValueError, msgspec.MsgspecError):
                return list(map(_fast_decode, self.texts))
        return [self.row(index) for index in range(len(self))]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the rows as one string, joined by NUL, which valid JSON cannot hold."""
        return _unpickled, (self.prefix, self.numbers, "\0".join(self.texts))

    @property
    def names(self) -> Sequence[str]:
        first = self._rows[0]
        return [*first, *sorted(set().union(*self._rows).difference(first))]

    def rows(self) -> list[Row]:
        return self._rows

    def column(self, name: str) -> list[Any]:
        return [row.get(name) for row in self._rows]

    def row(self, index: int) -> Row:
        """The standard parser is slower, but it takes NaN, and says where a mistake is."""
        place, text = self.place(index), self.texts[index]
        try:
            row = json.loads(text.lstrip("\ufeff"))
        except json.JSONDecodeError as error:
            raise invalid_json(place, f"{error.msg.removesuffix(' at')} at column {error.colno}") from None
        except (RecursionError, ValueError):
            raise invalid_json(place, TOO_DEEP) from None
        if not isinstance(row, dict):
            raise UserError(f'{place}: not an object.\n  A row looks like {{"input": "...", "output": "..."}}.')
        if flaw := flaw_in(row):
            raise UserError(f"{place}: {flaw}.\n  Mend or remove the row.")
        return row

    def take(self, indices: Sequence[int]) -> Self:
        return replace(self, numbers=[self.numbers[n] for n in indices], texts=[self.texts[n] for n in indices])


def _unpickled(prefix: str, numbers: Sequence[int], text: str) -> JsonRows:
    return JsonRows(prefix, numbers, text.split("\0"))


def flaw_in(value: Any) -> str | None:
    """Finds what a JSON parser accepts, but a tokenizer or a deep copy would later fail on."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        try:
            "".join(item for item in level if isinstance(item, str)).encode()
        except UnicodeEncodeError as error:
            return f"it holds {error.object[error.start]!a}, which is half of a surrogate pair and no character"
        nested = ([*item, *item.values()] if type(item) is dict else item for item in level)
        if not (level := [child for item in nested if isinstance(item, dict | list) for child in item]):
            return None
    return f"it is nested too deeply (over {MAX_DEPTH} levels)"


def read_json(opened: Callable[[], TextIO], label: str, prompt_columns: Sequence[str]) -> Iterator[Batch]:
    with opened() as file:
        cursor = JsonCursor(file, label)
        is_an_object, first_line = cursor.peek() == "{", cursor.line
        holder = _key_of_rows(cursor, prompt_columns) if is_an_object else None
        has_a_row_a_line = is_an_object and holder is None and cursor.line == first_line
    with opened() as file:
        if has_a_row_a_line:
            yield from _lines(file, label)
        else:
            cursor = JsonCursor(file, label)
            yield from batched_rows(_unwrapped(cursor) if holder is None else _wrapped(cursor, holder), label)


def _key_of_rows(cursor: JsonCursor, prompt_columns: Sequence[str]) -> str | None:
    """The key under which the first object has the rows, as in `{"data": [...]}`. None if it is a row itself."""
    keys, holders = [], []
    for key in cursor.members():
        keys.append(key)
        first = next(items := _values_under(cursor), (None, ""))[0]
        if isinstance(first, dict) and (key == "data" or find_column(prompt_columns, list(first))):
            holders.append(key)
        deque(items, maxlen=0)
    if not holders or find_column(prompt_columns, keys):
        return None
    if len(holders) > 1:
        raise UserError(f"{cursor.label}: it has rows under {some(holders)}.\n  Save each list as a file of its own.")
    return holders[0]


def _values_under(cursor: JsonCursor) -> Iterator[tuple[Any, str]]:
    """A list's items. Any other value is skipped."""
    if cursor.peek() == "[":
        yield from cursor.items()
    else:
        cursor.value()


def _wrapped(cursor: JsonCursor, holder: str) -> Iterator[str]:
    while cursor.peek():
        for key in cursor.members():
            yield from (text for _, text in _values_under(cursor) if key == holder)


def _unwrapped(cursor: JsonCursor) -> Iterator[str]:
    while start := cursor.peek():
        yield from (text for _, text in (cursor.items() if start == "[" else [cursor.value()]))


def _lines(file: TextIO, label: str) -> Iterator[Batch]:
    for first, text in whole_lines(file, label):
        lines = text.removesuffix("\n").split("\n")
        batch = JsonRows(f"{label}:", range(first, first + len(lines)), lines)
        if not all(map(str.strip, lines)):
            batch = batch.take([index for index, line in enumerate(lines) if line.strip()])
        if batch:
            yield batch


def batched_rows(rows: Iterator[str], label: str) -> Iterator[Batch]:
    first, texts, size = 1, list[str](), 0
    for text in rows:
        texts.append(text)
        if (size := size + len(text)) >= BATCH_BYTES:
            yield JsonRows(f"{label}, row ", range(first, first + len(texts)), texts)
            first, texts, size = first + len(texts), [], 0
    if texts:
        yield JsonRows(f"{label}, row ", range(first, first + len(texts)), texts)
