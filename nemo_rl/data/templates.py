"""What a recipe puts around a row's prompt: a prompt template and a system prompt."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import Problem, refuse
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.chats import BadRow, Message
from nemo_rl.data.files import read_text
from nemo_rl.data.golds import as_text
from nemo_rl.data.rows import Batch, Row, find_field, some, value_in
from nemo_rl.errors import UserError, closest

# A LaTeX command with its arguments is text. `\n` is no command, but a line break in the wrong kind of quotes.
_LATEX = r"\\(?![nrt]\{)[a-zA-Z]+(?:\{[^{}]*\})+"
_NAMED = re.compile(rf"({_LATEX}|\{{\{{|\}}\}}|\{{\}}|\{{ *\w[^{{}}\n]*\}})")
_UNNAMED = re.compile(r"(\{\{|\}\}|\{\})")


@dataclass(frozen=True)
class PromptTemplate:
    """Either `{}` stands for the row's prompt, or the template names the columns that it makes the prompt from."""

    key: str
    texts: tuple[str, ...] = ("", "")  # what stands before, between and after the places
    columns: tuple[str, ...] = ()
    unfilled: tuple[str, ...] = ()  # names in braces beside a `{}`, which are text

    @classmethod
    def of(cls, source: DatasetConfig, key: str) -> Self:
        if source.prompt_file:
            key, label, text = f"{key}.prompt_file", source.prompt_file, read_text(locate(source.prompt_file))
        elif source.prompt_template is not None:
            key, label, text = f"{key}.prompt_template", f"{key}.prompt_template", source.prompt_template
        else:
            return cls(key)
        tokens = _NAMED.split(text)
        names = tuple(token[1:-1].strip() for token in tokens[1::2] if _is_a_place(token))
        if names and all(names):
            return cls(key, _between_places(tokens), names)
        if len(texts := _between_places(_UNNAMED.split(text))) != 2:
            raise UserError(
                f"{label}: holds {len(texts) - 1} places for the prompt.\n"
                r"  Write {} once, and double other empty braces, as in \boxed{{}}. Or name columns, as in {question}."
            )
        return cls(key, texts, unfilled=tuple(filter(None, names)))

    @property
    def wanted(self) -> list[str]:
        """The names by which a header is known."""
        return [name for column in self.columns for name in (column, column.partition(".")[0])]

    def require_used(self, source: DatasetConfig, name: str) -> None:
        """`name` is a key of the data set that names the prompt's column."""
        column = getattr(source, name)
        if self.columns and column not in (DatasetConfig.model_fields[name].default, *self.wanted):
            cause = f"It makes the prompt from {some(self.columns)}, so {name} = {column} would have no effect."
            raise refuse(self.key, cause, f"Add {{{column}}} to the template, or remove {name}.")

    def warnings(self, names: Sequence[str], answers: Sequence[str]) -> Iterator[Problem]:
        """`names` are the data set's columns, and `answers` those that the model is to come up with."""
        hidden = {find_field(answer, names) for answer in answers} - {None}
        if leaked := [column for column in self.columns if find_field(column, names) in hidden]:
            cause = f"{self.key} puts the answer, {{{leaked[0]}}}, into every prompt, where the model can copy it."
            yield Problem(self.key, cause, "Remove it, or double its braces if it is meant as text.")
        if left := [name for name in self.unfilled if find_field(name, names)]:
            cause = f"{self.key} has a {{}}, so {{{left[0]}}} stays as text and is not filled from that column."
            yield Problem(self.key, cause, "Name the prompt's column in place of {}, or double the other braces.")

    def wrap(self, messages: list[Message]) -> list[Message]:
        """Puts the last user message in the place of `{}`."""
        if self.columns or not any(self.texts):
            return messages
        last = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=len(messages) - 1)
        wrapped = messages[last] | {"content": messages[last]["content"].join(self.texts)}
        return [*messages[:last], wrapped, *messages[last + 1 :]]

    def fill(self, row: Row) -> str:
        return self._filled(list(row), lambda name: [row[name]])[0]

    def fill_all(self, batch: Batch) -> list[str]:
        try:
            return self._filled(batch.names, batch.column)
        except BadRow as in_batch:
            for index in range(len(batch)):
                try:
                    self.fill(batch.row(index))
                except BadRow as error:
                    raise error.at(batch.place(index)) from None
            raise in_batch.at(batch.place(0)) from None  # its rows spell a column in different ways

    def _filled(self, names: Sequence[str], column: Callable[[str], list[Any]]) -> list[str]:
        columns = []
        for name in self.columns:
            if (found := find_field(name, names)) is None:
                meant = "".join(f"Did you mean {{{other}}}? " for other in closest(name, names))
                cause = f"{self.key} names {{{name}}}, and there is no such column, only {some(names, 10)}"
                raise BadRow(cause, f"{meant}Braces that are text are doubled, as in {{{{{name}}}}}.")
            values = column(found[0])
            if found[1] or set(map(type, values)) != {str}:
                values = [_as_text(value_in(value, found[1]), name) for value in values]
            columns.append(values)
        if not all(map(str.strip, map("".join, zip(*columns, strict=True)))):
            raise BadRow(f"the prompt is empty, with nothing in {some(self.columns)}", "Fill it in, or remove the row.")
        pattern = "{}".join(text.replace("{", "{{").replace("}", "}}") for text in self.texts)
        return list(map(pattern.format, *columns))


def _is_a_place(token: str) -> bool:
    return token[0] == "{" and token != "{{"


def _between_places(tokens: list[str]) -> tuple[str, ...]:
    """`tokens` has text and markup in turn. As in `str.format`, `{{` and `}}` are braces."""
    texts = [tokens[0]]
    for markup, text in zip(tokens[1::2], tokens[2::2], strict=True):
        if _is_a_place(markup):
            texts.append(text)
        else:
            texts[-1] += (markup[0] if markup in ("{{", "}}") else markup) + text
    return tuple(texts)


def _as_text(value: Any, name: str) -> str:
    """A list, such as a question's choices, has an item a line."""
    items = value if isinstance(value, list) else [value]
    if any(item is None or item != item for item in items):
        raise BadRow(f"it has no value for the template's {{{name}}}", 'Give it one, even if that is "".')
    if any(isinstance(item, dict | list) for item in items):
        remedy = f"Name a field, as in {{{name}.text}}. A prompt that is messages goes in a template with {{}}."
        raise BadRow(f"the template's {{{name}}} is not text, but {value!r:.60}", remedy)
    return "\n".join(as_text(item) if isinstance(item, float | Decimal | bytes) else str(item) for item in items)


def system_prompt_of(source: DatasetConfig) -> str | None:
    return read_text(locate(source.system_prompt_file)) if source.system_prompt_file else source.system_prompt


def with_system_prompt(text: str | None, messages: list[Message], shots: Sequence[Message] = ()) -> list[Message]:
    """One system message, with `text` before the row's own, then the `shots`, and then the row's other messages."""
    if text is None and not shots:
        return messages
    own, rest = system_and_rest(messages)
    system = "\n\n".join([text.rstrip() if own else text, *own] if text else own)
    return [*[{"role": "system", "content": system}] * bool(system), *shots, *rest]


def system_and_rest(messages: list[Message]) -> tuple[list[str], list[Message]]:
    count = next((n for n, message in enumerate(messages) if message["role"] != "system"), len(messages) - 1)
    return [message["content"] for message in messages[:count]], messages[count:]
