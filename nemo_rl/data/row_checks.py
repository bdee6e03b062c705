"""Checking every row of a data set, and keeping nine bytes of each: the prompt's hash and the gold's status.

Most batches are plain, which a few passes over whole columns prove. Any other is read row by row.
"""

from array import array
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any

from nemo_rl.data.chats import USUAL_ROLES, BadRow, are_plain_texts, read_prompt, read_tools
from nemo_rl.data.columns import Columns
from nemo_rl.data.golds import are_plain_golds, as_text, final_answer, math_gold_status
from nemo_rl.data.rows import Batch

MAX_FORMS = 64


class RowChecker:
    def __init__(self, grades_math: bool) -> None:
        self._grades_math = grades_math
        self.prompt_hashes = array("q")  # of the prompts as written, without system messages
        self.gold_statuses = bytearray()
        self.first_of_form: dict[Hashable, int] = {}  # a form is a row's roles, and whether it has tools

    def add(self, batch: Batch, columns: Columns, filled: list[str] | None) -> None:
        """`filled` has the prompts, if a template makes them from several columns."""
        prompts, stored_golds, tools = columns.values(batch.column)
        prompts = filled or prompts
        commas = batch.has_decimal_commas
        if not any(tools) and (turns := _plain_turns(prompts)):
            golds: Sequence[Any] = columns.fields(stored_golds)
            if turns[-1][0] == "assistant":
                answers = turns.pop()[1]
                golds = answers if set(map(type, golds)) == {type(None)} else golds
            if turns and are_plain_texts(turns[-1][1]) and are_plain_golds(golds, commas):
                self._note_form((False, *((role, 2) for role, _ in turns)))
                asked = [texts for role, texts in turns if role != "system"] or [[""] * len(batch)]
                texts = asked[0] if len(asked) == 1 else map("\0".join, zip(*asked, strict=True))
                self.prompt_hashes.fromlist(list(map(hash, texts)))
                self.gold_statuses += bytes(len(batch))
                return
        for index, values in enumerate(zip(prompts, stored_golds, tools, strict=True)):
            try:
                self._add_row(*columns.cleaned(*values), commas)
            except BadRow as error:
                raise error.at(batch.place(index)) from None

    def _add_row(self, written: Any, solution: Any, tools: Any, decimal_commas: bool) -> None:
        messages, answer = read_prompt(written)
        gold = final_answer(as_text(solution) or as_text(answer))
        self._note_form((read_tools(tools) is not None, *[(message["role"], len(message)) for message in messages]))
        self.prompt_hashes.append(hash("\0".join([m["content"] for m in messages if m["role"] != "system"])))
        self.gold_statuses.append(math_gold_status(gold, decimal_commas) if self._grades_math else not gold)

    def _note_form(self, form: Hashable) -> None:
        if len(self.first_of_form) < MAX_FORMS:
            self.first_of_form.setdefault(form, len(self.prompt_hashes))


def _plain_turns(prompts: list[Any]) -> list[tuple[str, Sequence[str]]]:
    """Each turn's role and texts, if the prompts all have the same roles, and nothing but text. Otherwise none."""
    if (types := set(map(type, prompts))) == {str}:
        return [("user", prompts)]
    if types != {list} or len(set(map(len, prompts))) > 1:
        return []
    turns: list[tuple[str, Sequence[str]]] = []
    for messages in zip(*prompts, strict=True):
        try:
            roles, texts = set(map(itemgetter("role"), messages)), list(map(itemgetter("content"), messages))
        except (KeyError, TypeError):
            return []
        has_only_text = set(map(len, messages)) == {2} and set(map(type, texts)) == {str}
        if not has_only_text or len(roles) > 1 or not roles <= USUAL_ROLES:
            return []
        turns.append((roles.pop(), texts))
    return turns
