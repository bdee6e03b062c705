"""Which columns hold the prompt, the gold and the tools, and what a row has in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from nemo_rl.data.chats import from_text, without_nulls
from nemo_rl.data.rows import Batch, find_column, find_field, no_prompt_column


@dataclass(frozen=True)
class Columns:
    prompt: str
    messages: str | None  # for the rows that leave `prompt` blank
    gold: str | None
    gold_field: str  # as in `reward_model.ground_truth`
    tools: str | None
    is_padded: bool  # Arrow gives every struct the fields of all the others, as nulls

    @classmethod
    def of(cls, batch: Batch, prompts: Sequence[str], golds: Sequence[str]) -> Self:
        """Finds the columns in a batch. `prompts` and `golds` are their possible names, in order of preference."""
        if (prompt := find_column(prompts, names := batch.names)) is None:
            raise no_prompt_column(batch.place(0), prompts, names)
        gold, field = next((found for name in golds if (found := find_field(name, names))), (None, ""))
        others = [name for name in names if name not in (prompt, gold)]
        messages, tools = find_column(["messages"], others), find_column(["tools"], others)
        return cls(prompt, messages, gold, field, tools, batch.pads_with_nulls)

    def values(self, column: Callable[[str], list[Any]]) -> tuple[list[Any], list[Any], list[Any]]:
        """The prompts, golds and tools as they are stored. `column` gives the rows' values under a name."""
        prompts = column(self.prompt)
        if self.messages:
            pairs = zip(prompts, column(self.messages), strict=True)
            prompts = [other if prompt in (None, "") else prompt for prompt, other in pairs]
        golds, tools = (column(name) if name else [None] * len(prompts) for name in (self.gold, self.tools))
        return prompts, golds, tools

    def fields(self, golds: list[Any]) -> list[Any]:
        """Takes `gold_field` out of each gold. A gold that is not an object is wrapped, to leave it to `cleaned`."""
        name = self.gold_field
        return [gold.get(name) if isinstance(gold, dict) else [gold] for gold in golds] if name else golds

    def cleaned(self, prompt: Any, gold: Any, tools: Any) -> tuple[Any, Any, Any]:
        """One row's `values`, as its author wrote them."""
        if self.gold_field:
            is_text = isinstance(gold, str) and gold.lstrip().startswith("{")
            holder = from_text(gold, str(self.gold)) if is_text else gold
            gold = holder.get(self.gold_field) if isinstance(holder, dict) else None
        if self.is_padded:
            return without_nulls(prompt), without_nulls(gold), without_nulls(tools)
        return prompt, gold, tools
