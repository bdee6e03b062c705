"""One data set: every row is checked once, and then built again whenever it is asked for."""

import re
from dataclasses import dataclass

import numpy as np

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.chats import Message, Schemas, read_prompt, read_tools
from nemo_rl.data.columns import Columns
from nemo_rl.data.files import read_text
from nemo_rl.data.golds import Kind, as_solution, final_answer, with_a_decimal_point
from nemo_rl.data.rows import Batch, Row, some
from nemo_rl.data.sources import batches_of, gold_columns, prompt_columns
from nemo_rl.data.spool import Spool
from nemo_rl.data.survey import Survey
from nemo_rl.errors import UserError


@dataclass(frozen=True, slots=True)
class Example:
    messages: list[Message]
    gold: str | None
    row: Row
    place: str
    env_name: str
    tools: Schemas | None = None  # the row's own


class Dataset:
    def __init__(self, source: DatasetConfig, key: str, seed: int, grades_math: bool) -> None:
        self.source, self.key, self.seed, self._grades_math = source, key, seed, grades_math
        self._template = _read_template(source.prompt_file)
        self._system = [read_text(locate(source.system_prompt_file))] if source.system_prompt_file else []
        self._spool = Spool[tuple[Batch, Columns]](source.data_path or source.dataset_name)

        survey, wanted = Survey(grades_math), (prompt_columns(source), gold_columns(source))
        for batch in batches_of(source, key, seed):
            columns = Columns.of(batch, *wanted)
            survey.add(batch, columns)
            self._spool.append((batch, columns), len(batch))
        if not self._spool:
            raise refuse(f"{key}.data_path", "The data set has no rows.", "Add some, or name another.")
        self.prompt_hashes = np.frombuffer(survey.prompt_hashes, np.int64)
        self.gold_kinds = np.frombuffer(survey.gold_kinds, np.uint8)
        self._first_of_form = list(survey.first_of_form.values())
        if Kind.DECIMAL_COMMA in survey.gold_kinds:
            self.gold_kinds[self.gold_kinds == Kind.POINT_AND_THREE_DIGITS.value] = Kind.AMBIGUOUS

        self.needs_golds = grades_math or source.num_shots > 0
        has_gold = (self.gold_kinds == Kind.USABLE.value) | (self.gold_kinds >= Kind.DECIMAL_COMMA.value)
        if not has_gold.any() and (self.needs_golds or source.output_key not in (None, "output")):
            raise self._no_golds()
        rows = np.arange(len(self._spool), dtype=np.uint32)
        shots, self.rows = np.split(rows[has_gold] if self.needs_golds else rows, [source.num_shots])
        if not len(self.rows):
            raise refuse(f"{key}.num_shots", f"The data set has only {len(shots)} rows.", "Use fewer worked examples.")
        self._shots = [message for shot in shots for message in self._worked_example(shot)]

    def one_of_each_form(self) -> list[Example]:
        """A chat template that takes these takes the rest, unless it goes by a message's text."""
        rows = [int(self.rows[0]), *self._first_of_form]
        return [self.example(row) for row in dict.fromkeys(rows)]

    def place(self, row: int) -> str:
        (batch, _), index = self._spool.find(row)
        return batch.place(index)

    def example(self, row: int) -> Example:
        (batch, columns), index = self._spool.find(row)
        values = batch.row(index)
        messages, solution, tools = self._read(values, columns)
        gold = final_answer(solution)
        if self._grades_math and batch.has_decimal_commas:
            gold = with_a_decimal_point(gold)
        if self._system or self._shots:
            own, messages = _system_and_rest(messages)
            system = "\n\n".join([*(text.rstrip() if own else text for text in self._system), *own])
            messages = [*[{"role": "system", "content": system}] * bool(system), *self._shots, *messages]
        return Example(messages, gold or None, values, batch.place(index), self.source.env_name, tools)

    def _read(self, values: Row, columns: Columns) -> tuple[list[Message], str, Schemas | None]:
        written, solution, tools = columns.cleaned(*(own for (own,) in columns.values(lambda name: [values.get(name)])))
        messages, answer = read_prompt(written)
        asked = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=-1)
        messages[asked] = messages[asked] | {"content": messages[asked]["content"].join(self._template)}
        return messages, as_solution(solution) or as_solution(answer), read_tools(tools)

    def _worked_example(self, row: int) -> list[Message]:
        (batch, columns), index = self._spool.find(row)
        messages, solution, _ = self._read(batch.row(index), columns)
        return [*_system_and_rest(messages)[1], {"role": "assistant", "content": solution}]

    def _no_golds(self) -> UserError:
        (batch, _), _ = self._spool.find(0)
        name = next(iter(gold_columns(self.source)), "any column")
        remedy = "Name the answer's column with the data set's output_key"
        return UserError(
            f"{batch.place(0)}: no row has a usable gold answer in {name}. Columns: {some(batch.names, 10)}.\n"
            f"  {remedy}{'' if self.needs_golds else ', or set that to null'}."
        )


def _system_and_rest(messages: list[Message]) -> tuple[list[str], list[Message]]:
    count = next((n for n, message in enumerate(messages) if message["role"] != "system"), len(messages) - 1)
    return [message["content"] for message in messages[:count]], messages[count:]


def _read_template(file: str | None) -> tuple[str, str]:
    """The text before and after the prompt. As in `str.format`, `{{` and `}}` are braces."""
    if file is None:
        return "", ""
    tokens = re.split(r"(\{\{|\}\}|\{\})", read_text(locate(file)))
    if tokens.count("{}") != 1:
        raise UserError(
            f"{file}: holds {tokens.count('{}')} places for the prompt.\n"
            r"  Write {} once, and double other empty braces, as in \boxed{{}}."
        )
    plain, place = [token[0] if token in ("{{", "}}") else token for token in tokens], tokens.index("{}")
    return "".join(plain[:place]), "".join(plain[place + 1 :])
