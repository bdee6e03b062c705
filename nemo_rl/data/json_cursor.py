"""A JSON document, read a value at a time, so that its size does not matter."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from nemo_rl.data.rows import MAX_ROW_CHARACTERS, too_large
from nemo_rl.errors import UserError

MAX_DEPTH = 100
TOO_DEEP = f"nested too deeply (over {MAX_DEPTH} levels), or a number is too long"
_READ_AHEAD, _LONGEST_TOKEN = 1 << 16, len(r"\ud83d\ude00")
_SPACE = re.compile(r"[ \t\n\ufeff]*")  # files that were joined with `cat` keep their BOMs
_value_at = json.JSONDecoder().raw_decode
_before_an_object = re.compile(r"[ \t\n]*+,[ \t\n]*+(?=\{)").match


def invalid_json(place: str, cause: str) -> UserError:
    return UserError(f"{place}: not valid JSON: {cause}.\n  Write one object a line, or one list of them.")


class JsonCursor:
    def __init__(self, file: TextIO, label: str) -> None:
        self._file, self.label = file, label
        self._text, self._at, self._first_line = "", 0, 1  # the buffer, the position in it, and its first line

    @property
    def line(self) -> int:
        return self._first_line + self._text.count("\n", 0, self._at)

    def peek(self) -> str:
        """The next character that is not a space. Empty at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def expect(self, characters: str) -> str:
        if not (found := self.peek()) or found not in characters:
            raise invalid_json(f"{self.label}:{self.line}", f"Expecting {' or '.join(characters)}")
        self._at += 1
        return found

    def value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        self.peek()
        while True:
            try:
                value, end = _value_at(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut_short = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text)
                if may_be_cut_short and self._read_more():
                    continue
                place = f"{self.label}:{self._first_line + error.lineno - 1}"
                near = error.doc[error.pos :][:20]
                raise invalid_json(place, f"{error.msg.removesuffix(' at')} at {near!r}") from None
            except (RecursionError, ValueError):
                raise invalid_json(f"{self.label}:{self.line}", TOO_DEEP) from None
            if end + 2 < len(self._text) or not self._read_more():  # `1e` may go on as `1e-5`
                text, self._at = self._text[self._at : end], end
                return value, text

    def items(self) -> Iterator[tuple[Any, str]]:
        """The items of the list that comes next, each with its text."""
        for _ in self._entries("[", "]"):
            yield self.value()
            yield from self._buffered_objects()

    def _buffered_objects(self) -> list[tuple[Any, str]]:
        """A fast path: the list's next objects, as far as they are whole in the buffer."""
        text, end, objects = self._text, self._at, []
        with suppress(RecursionError, ValueError):
            while comma := _before_an_object(text, end):
                value, end = _value_at(text, start := comma.end())
                objects.append((value, text[start:end]))
        self._at = end
        return objects

    def members(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads each one's value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise invalid_json(f"{self.label}:{self.line}", "Expecting a name in double quotes")
            key, _ = self.value()
            self.expect(":")
            yield key

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        """Reads the brackets and the commas, and pauses where the caller must read an entry."""
        self.expect(opening)
        if self.peek() != closing:
            yield
        while self.expect("," + closing) == ",":
            yield

    def _read_more(self) -> bool:
        if (held := len(self._text) - self._at) >= MAX_ROW_CHARACTERS:
            raise too_large(f"{self.label}:{self.line}")
        if more := self._file.read(max(_READ_AHEAD, min(held, MAX_ROW_CHARACTERS - held))):
            self._first_line, self._text, self._at = self.line, self._text[self._at :] + more, 0
        return bool(more)
