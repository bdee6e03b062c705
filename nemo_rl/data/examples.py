"""Rows become examples: messages for the model, and a gold answer for the reward."""

import random
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import islice
from typing import Any

from nemo_rl.config import Config
from nemo_rl.config.paths import locate
from nemo_rl.config.problems import Problem, refuse
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.files import Row, read_text
from nemo_rl.data.order import Share
from nemo_rl.data.sources import Format, format_of, rows_of
from nemo_rl.errors import UserError

_FAULTS = {
    "empty_golds": "rows have an empty gold answer and are left out",
    "duplicates": "training rows repeat another row's prompt",
    "validation_overlap": "validation prompts are training prompts too",
}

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
    faults: dict[str, list[str]]  # the places of the rows with each of `_FAULTS`
    mix: list[Share]  # empty unless the data sets have weights

    def warnings(self) -> list[Problem]:
        return [
            Problem("data", f"{len(places)} {_FAULTS[name]}: {_some(places)}.", "Mend or remove those rows.")
            for name, places in self.faults.items()
            if places
        ]


def load_examples(config: Config) -> Splits:
    train, validation, empty, mix = list[Example](), list[Example](), list[str](), list[Share]()
    for use in ("train", "validation"):
        for key, source in config.data.sources(use):
            seed = config.grpo.seed if source.seed is None else source.seed
            examples = _load(source, key, seed, config.env[source.env_name].grades_math, empty)
            kept, held_out = _hold_out(examples, source, key, seed) if use == "train" else ([], examples)
            train += kept
            mix += [Share(len(kept), source.weight)] if kept and source.weight else []
            validation += held_out

    first = {example.identity: example for example in reversed(train)}
    faults = {
        "empty_golds": empty,
        "duplicates": [example.place for example in train if first[example.identity] is not example],
        "validation_overlap": [example.place for example in validation if example.identity in first],
    }
    return Splits(train, validation, faults, mix)


def _load(source: DatasetConfig, key: str, seed: int, needs_gold: bool, without_gold: list[str]) -> list[Example]:
    form, template = format_of(source), _read_template(source.prompt_file)
    examples = [
        Example(_messages(row, form, template, place), _gold(row, form), row, place, source.env_name)
        for place, row in islice(rows_of(source, key, seed), source.max_samples)
    ]
    if not examples:
        raise refuse(f"{key}.data_path", "The data set has no rows.", "Add some, or name another.")
    if needs_gold or source.num_shots:
        without_gold += [example.place for example in examples if example.gold is None]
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
    if not isinstance(prompt, list | None) or not all(map(is_message, prompt or [])):
        raise UserError(f"{place}: the prompt is neither text nor messages.\n  A message has a role and text content.")
    messages = list(prompt or [])
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()  # it is the answer
    if not messages or not messages[-1]["content"].strip():
        raise UserError(f"{place}: the prompt is empty.\n  Fill it in, or remove the row.")
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"].join(template)}]


def is_message(message: Any) -> bool:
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
    if all(example.gold is None for example in examples):
        raise UserError(
            f"{examples[0].place}: no row has a gold answer in {form.gold}. "
            f"Columns: {_some(list(examples[0].row), 10)}.\n"
            "  Name the answer's column with output_key, in a ResponseDataset."
        )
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
