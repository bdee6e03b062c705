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
from nemo_rl.data.golds import GoldStatus, as_text, final_answer, with_a_decimal_point
from nemo_rl.data.row_checks import RowChecker
from nemo_rl.data.row_store import RowStore
from nemo_rl.data.rows import Batch, Row, some
from nemo_rl.data.sources import batches_of, gold_columns, prompt_columns
from nemo_rl.errors import UserError


@dataclass(frozen=True, slots=True)
class Example:
    messages: list[Message]
    gold: str | None
    row: Row
    place: str  # the file and line
    env_name: str
    tools: Schemas | None = None  # from the row, besides the environment's
    dataset: str = ""  # the data set's name


class Dataset:
    def __init__(self, source: DatasetConfig, key: str, seed: int, grades_math: bool) -> None:
        self.source, self.key, self.seed = source, key, seed
        self._grades_math = grades_math
        self._template = _read_template(source.prompt_file)
        self._system = [read_text(locate(source.system_prompt_file))] if source.system_prompt_file else []
        self._store = RowStore[tuple[Batch, Columns]](source.data_path or source.dataset_name)

        checker = RowChecker(grades_math)
        for batch in batches_of(source, key, seed):
            columns = Columns.of(batch, prompt_columns(source), gold_columns(source))
            checker.add(batch, columns)
            self._store.append((batch, columns), len(batch))
        if not self._store:
            raise refuse(f"{key}.data_path", "The data set has no rows.", "Add some, or name another.")
        self.prompt_hashes = np.frombuffer(checker.prompt_hashes, np.int64)
        self.gold_statuses = statuses = np.frombuffer(checker.gold_statuses, np.uint8)
        self._first_of_form = list(checker.first_of_form.values())
        if GoldStatus.DECIMAL_COMMA in checker.gold_statuses:
            statuses[statuses == GoldStatus.POINT_AND_THREE_DIGITS.value] = GoldStatus.AMBIGUOUS

        self.needs_golds = grades_math or source.num_shots > 0
        has_gold = (statuses == GoldStatus.USABLE.value) | (statuses >= GoldStatus.DECIMAL_COMMA.value)
        if not has_gold.any() and (self.needs_golds or source.output_key not in (None, "output")):
            raise self._no_golds()
        rows = np.arange(len(self._store), dtype=np.uint32)
        shots, self.rows = np.split(rows[has_gold] if self.needs_golds else rows, [source.num_shots])
        if not len(self.rows):
            raise refuse(f"{key}.num_shots", f"The data set has only {len(shots)} rows.", "Use fewer worked examples.")
        self._shots = [message for shot in shots for message in self._few_shot_messages(shot)]

    def one_of_each_form(self) -> list[Example]:
        """One example for each sequence of roles. A chat template that takes these should take the rest."""
        rows = [int(self.rows[0]), *self._first_of_form]
        return [self.example(row) for row in dict.fromkeys(rows)]

    def example(self, row: int) -> Example:
        (batch, columns), index = self._store.find(row)
        values = batch.row(index)
        messages, solution, tools = self._read(values, columns)
        gold = final_answer(solution)
        if self._grades_math and batch.has_decimal_commas:
            gold = with_a_decimal_point(gold)
        if self._system or self._shots:
            row_system, messages = _system_and_rest(messages)
            system = "\n\n".join([*(text.rstrip() if row_system else text for text in self._system), *row_system])
            messages = [*[{"role": "system", "content": system}] * bool(system), *self._shots, *messages]
        source = self.source
        return Example(messages, gold or None, values, batch.place(index), source.env_name, tools, str(source.name))

    def _read(self, values: Row, columns: Columns) -> tuple[list[Message], str, Schemas | None]:
        written, solution, tools = columns.cleaned(
            *(value for (value,) in columns.values(lambda name: [values.get(name)]))
        )
        messages, answer = read_prompt(written)
        last_user = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=-1)
        messages[last_user] = messages[last_user] | {"content": messages[last_user]["content"].join(self._template)}
        return messages, as_text(solution) or as_text(answer), read_tools(tools)

    def _few_shot_messages(self, row: int) -> list[Message]:
        (batch, columns), index = self._store.find(row)
        messages, solution, _ = self._read(batch.row(index), columns)
        return [*_system_and_rest(messages)[1], {"role": "assistant", "content": solution}]

    def _no_golds(self) -> UserError:
        (batch, _), _ = self._store.find(0)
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
    plain = [token[0] if token in ("{{", "}}") else token for token in tokens]
    return "".join(plain[: tokens.index("{}")]), "".join(plain[tokens.index("{}") + 1 :])
