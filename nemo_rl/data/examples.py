"""Rows become examples: messages for the model, and a gold answer for the reward."""

import logging
import random
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.data import DataConfig, DatasetConfig
from nemo_rl.data.files import Row, read_text
from nemo_rl.data.sources import Format, format_of, rows_of
from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Example:
    messages: list[Message]
    gold: str | None
    row: Row
    place: str
    env_name: str

    @property
    def identity(self) -> tuple[str, ...]:
        return tuple(message["content"] for message in self.messages if message["role"] != "system")


@dataclass(frozen=True)
class Splits:
    train: list[Example]
    validation: list[Example]


def load_examples(data: DataConfig, seed: int, envs_that_need_gold: Collection[str]) -> Splits:
    train, validation = [], []
    for key, source in data.sources("train"):
        own_seed = seed if source.seed is None else source.seed
        kept, held_out = _hold_out(_load(source, key, own_seed, envs_that_need_gold), source, key, own_seed)
        train += kept
        validation += held_out
    for key, source in data.sources("validation"):
        validation += _load(source, key, seed if source.seed is None else source.seed, envs_that_need_gold)

    seen = {example.identity for example in train}
    if len(seen) < len(train):
        logger.warning("%d of %d training rows repeat another row's prompt.", len(train) - len(seen), len(train))
    if leaked := [example.place for example in validation if example.identity in seen]:
        logger.warning("%d validation prompts are training prompts too: %s.", len(leaked), _some(leaked))
    return Splits(train, validation)


def _load(source: DatasetConfig, key: str, seed: int, envs_that_need_gold: Collection[str]) -> list[Example]:
    form, template = format_of(source), _read_template(source.prompt_file)
    examples = [
        Example(_messages(row, form, template, place), _gold(row, form), row, place, source.env_name)
        for place, row in rows_of(source, key, seed)
    ]
    if not examples:
        raise refuse(f"{key}.data_path", "The data set has no rows.", "Add some, or name another.")
    if source.env_name in envs_that_need_gold or source.num_shots:
        examples = _with_gold(examples, form)

    shots, examples = examples[: source.num_shots], examples[source.num_shots :]
    if not examples:
        raise refuse(f"{key}.num_shots", f"The data set has only {len(shots)} rows.", "Use fewer worked examples.")
    lead: list[Message] = []
    if source.system_prompt_file:
        lead.append({"role": "system", "content": read_text(locate(source.system_prompt_file))})
    for shot in shots:
        lead += [*shot.messages, {"role": "assistant", "content": _solution(shot.row, form)}]
    return [replace(example, messages=lead + example.messages) for example in examples] if lead else examples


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


def _messages(row: Row, form: Format, template: tuple[str, str], place: str) -> list[Message]:
    if form.prompt not in row and "messages" not in row:
        raise UserError(
            f"{place}: there is no column {form.prompt}, only {_some(list(row), 10) or 'none'}.\n"
            "  Name the prompt's column with input_key, in a ResponseDataset."
        )
    prompt = row.get(form.prompt, row.get("messages"))
    if isinstance(prompt, str | int | float):
        prompt = [{"role": "user", "content": str(prompt)}]
    if not isinstance(prompt, list | None) or not all(map(_is_message, prompt or [])):
        raise UserError(f"{place}: the prompt is neither text nor messages.\n  A message has a role and text content.")
    messages = list(prompt or [])
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()  # it is the answer
    if not messages or not messages[-1]["content"].strip():
        raise UserError(f"{place}: the prompt is empty.\n  Fill it in, or remove the row.")
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"].join(template)}]


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(name), str) for name in ("role", "content"))


def _solution(row: Row, form: Format) -> str:
    column, _, name = form.gold.partition(".")
    value = row.get(form.gold)
    if value is None and isinstance(row.get(column), dict):
        value = row[column].get(name)
    chat = row.get(form.prompt, row.get("messages"))
    if value is None and isinstance(chat, list) and chat[-1]["role"] == "assistant":
        value = chat[-1]["content"]
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f") if value == value else ""  # never 1e-05; NaN is a blank cell
    return "" if value is None else str(value).strip()


def _gold(row: Row, form: Format) -> str | None:
    """A worked solution in GSM8K's style ends with a line `#### answer`."""
    solution = _solution(row, form)
    final = re.search(r"(?:^|\s)####(.*)\Z", solution)
    return (final[1].strip() if final else solution) or None


def _with_gold(examples: list[Example], form: Format) -> list[Example]:
    empty = [example.place for example in examples if example.gold is None]
    if len(empty) == len(examples):
        raise UserError(
            f"{empty[0]}: no row has a gold answer in {form.gold}. Columns: {_some(list(examples[0].row), 10)}.\n"
            "  Name the answer's column with output_key, in a ResponseDataset."
        )
    if empty:
        logger.warning("%d rows have an empty gold answer and are left out: %s.", len(empty), _some(empty))
    return [example for example in examples if example.gold is not None]


def _hold_out(examples: list[Example], source: DatasetConfig, key: str, seed: int) -> tuple[list[Example], ...]:
    """Splits by prompt, not by row, so that a repeated prompt never lands on both sides."""
    if not source.split_validation_size:
        return examples, []
    distinct = {example.identity: example for example in examples}
    count = max(1, round(len(distinct) * source.split_validation_size))
    if count >= len(distinct):
        cause = f"It leaves none of the {len(distinct)} distinct prompts to train on."
        raise refuse(f"{key}.split_validation_size", cause, "Lower it, or add rows.")
    held_out = {identity: distinct[identity] for identity in random.Random(seed).sample(list(distinct), count)}
    return [example for example in examples if example.identity not in held_out], list(held_out.values())


def _some(items: list[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + (", ..." if len(items) > most else "")
