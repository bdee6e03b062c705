"""One data set: every row is checked once, and then built again whenever it is asked for."""

from dataclasses import dataclass

import numpy as np

from nemo_rl.config.data_conflicts import require_kind
from nemo_rl.config.problems import Problem, refuse
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.chats import Message, Schemas, is_a_chat, read_prompt, read_tools
from nemo_rl.data.columns import Columns
from nemo_rl.data.golds import GoldStatus, as_text, final_answer, with_a_decimal_point
from nemo_rl.data.row_checks import RowChecker
from nemo_rl.data.row_store import RowStore
from nemo_rl.data.rows import Batch, Row, some
from nemo_rl.data.sources import batches_of, gold_columns, prompt_columns
from nemo_rl.data.templates import PromptTemplate, system_and_rest, system_prompt_of, with_system_prompt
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
    is_chat: bool = False  # whether the row has its prompt as messages, and not as plain text


class Dataset:
    def __init__(self, source: DatasetConfig, key: str, seed: int, grades_math: bool) -> None:
        require_kind(source, key, "prompts")
        self.source, self.key, self.seed = source, key, seed
        self._grades_math = grades_math
        self._template = template = PromptTemplate.of(source, key)
        template.require_used(source, "input_key")
        self._system = system_prompt_of(source)
        self._store = RowStore[tuple[Batch, Columns]](source.data_path or source.dataset_name)

        checker = RowChecker(grades_math)
        wanted = template.wanted or prompt_columns(source)
        for batch in batches_of(source, key, seed, wanted):
            filled = template.fill_all(batch) if template.columns else None
            columns = Columns.of(batch, wanted, gold_columns(source))
            checker.add(batch, columns, filled)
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

    def warnings(self) -> list[Problem]:
        (batch, _), _ = self._store.find(0)
        return list(self._template.warnings(batch.names, gold_columns(self.source)))

    def one_of_each_form(self) -> list[Example]:
        """One example for each sequence of roles. A chat template that takes these should take the rest."""
        rows = [int(self.rows[0]), *self._first_of_form]
        return [self.example(row) for row in dict.fromkeys(rows)]

    def example(self, row: int) -> Example:
        (batch, columns), index = self._store.find(row)
        values = batch.row(index)
        messages, solution, tools, is_chat = self._read(values, columns)
        gold = final_answer(solution)
        if self._grades_math and batch.has_decimal_commas:
            gold = with_a_decimal_point(gold)
        messages = with_system_prompt(self._system, messages, self._shots)
        env_name, name = self.source.env_name, str(self.source.name)
        return Example(messages, gold or None, values, batch.place(index), env_name, tools, name, is_chat)

    def _read(self, values: Row, columns: Columns) -> tuple[list[Message], str, Schemas | None, bool]:
        written, solution, tools = columns.cleaned(
            *(value for (value,) in columns.values(lambda name: [values.get(name)]))
        )
        written = self._template.fill(values) if self._template.columns else written
        messages, answer = read_prompt(written)
        return (
            self._template.wrap(messages),
            as_text(solution) or as_text(answer),
            read_tools(tools),
            is_a_chat(written),
        )

    def _few_shot_messages(self, row: int) -> list[Message]:
        (batch, columns), index = self._store.find(row)
        messages, solution, *_ = self._read(batch.row(index), columns)
        return [*system_and_rest(messages)[1], {"role": "assistant", "content": solution}]

    def _no_golds(self) -> UserError:
        (batch, _), _ = self._store.find(0)
        name = next(iter(gold_columns(self.source)), "any column")
        remedy = "Name the answer's column with the data set's output_key"
        return UserError(
            f"{batch.place(0)}: no row has a usable gold answer in {name}. Columns: {some(batch.names, 10)}.\n"
            f"  {remedy}{'' if self.needs_golds else ', or set that to null'}."
        )
