"""The ways in which files hold a preference pair's responses, with the prompt beside them or inside both."""

import re
from typing import Any, NamedTuple

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.chats import BadRow, Message, Schemas, is_a_chat, shared_length
from nemo_rl.data.conversations import is_blank, read_messages
from nemo_rl.data.row_cells import NO_RESPONSE, TIE, LeftOut, RowCells
from nemo_rl.data.rows import find_field, some

_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?\s*")


class PairParts(NamedTuple):
    prompt: list[Message]  # empty if the row has none
    responses: list[list[Message]]  # chosen and rejected
    is_plain_text: bool = False


def with_usual_columns(cells: RowCells) -> RowCells:
    """OpenAI's files for DPO have the messages and the tools inside `input`, and their own names for the responses."""
    if cells["preferred_output"] is None:
        return cells
    names = {"input": "input.messages", "tools": "input.tools"}
    names |= {"chosen": "preferred_output", "rejected": "non_preferred_output"}
    return RowCells(
        cells.row | {ours: value for ours, own in names.items() if (value := cells[own]) is not None}, cells.is_padded
    )


def read_pair(cells: RowCells, source: DatasetConfig, prompt: list[Message], tools: Schemas | None) -> PairParts:
    """`prompt` is what the row has beside its responses, if anything."""
    names, values = _preference(cells, [source.chosen_key, source.rejected_key])
    if any(map(is_blank, values)):
        raise LeftOut(NO_RESPONSE)
    if values[0] == values[1]:
        raise LeftOut(TIE)
    if not prompt and all(isinstance(value, str) and not is_a_chat(value) for value in values):
        if not all(map(_SPEAKER.match, values)):
            return _continuations(values)
        values = list(map(_transcript, values))
    sides = [read_messages(value, "assistant", tools, name) for name, value in zip(names, values, strict=True)]
    if sides[0] == sides[1]:
        raise LeftOut(TIE)
    if prompt and all(side[0]["role"] == "assistant" for side in sides):
        return PairParts(prompt, sides)
    shared = shared_length(*sides)
    if not all(side[shared:] for side in sides):
        raise LeftOut(NO_RESPONSE)
    if any(side[shared]["role"] != "assistant" for side in sides):
        cause = f"{' and '.join(names)} differ in message {shared + 1}, which is part of the prompt"
        raise BadRow(cause, "Give both the same prompt.")
    return PairParts(sides[0][:shared], [side[shared:] for side in sides])


def _preference(cells: RowCells, names: list[str]) -> tuple[list[str], list[Any]]:
    """The columns and values of the chosen and the rejected response."""
    if cells[names[0]] is None and cells[names[1]] is None:
        if (ranked := cells.nested("completions")) is not None:
            return ["completions"] * 2, _by_rank(ranked)
        if (preference := cells["overall_preference"]) is not None:
            if not _NUMBER.fullmatch(str(preference)):
                raise BadRow(f"overall_preference is {preference!r:.60}", "Give a number: below 0 prefers response1.")
            names = _in_order(float(preference), ["response1", "response2"])
    if missing := [name for name in names if not find_field(name, list(cells.row))]:
        cause = f"there is no column {missing[0]}, only {some(list(cells.row), 10)}"
        raise BadRow(cause, "Name the responses' columns with the data set's chosen_key and rejected_key.")
    return names, [cells[name] for name in names]


def _by_rank(ranked: Any) -> list[Any]:
    match ranked:
        case [
            {"rank": int() | float() as rank, "completion": one},
            {"rank": int() | float() as n, "completion": other},
        ]:
            return _in_order(rank - n, [one, other])
    raise BadRow("completions is not two objects with a rank and a completion", "Write a row for each pair.")


def _in_order[Item](lead: float, both: list[Item]) -> list[Item]:
    """A `lead` below 0 prefers the first."""
    if not (lead < 0 or lead > 0):
        raise LeftOut(TIE)
    return both if lead < 0 else both[::-1]


def _continuations(texts: list[str]) -> PairParts:
    """The prompt is the whole words with which both texts start."""
    shared = texts[0][: shared_length(texts[0].rstrip(), texts[1].rstrip())]
    prompt = shared[: max(map(shared.rfind, " \n")) + 1].rstrip()
    responses: list[list[Message]] = [[{"role": "assistant", "content": text[len(prompt) :]}] for text in texts]
    return PairParts([{"role": "user", "content": prompt}] * bool(prompt), responses, is_plain_text=True)


def _transcript(text: str) -> list[Message]:
    """A chat that is written out with `Human:` and `Assistant:`, as in Anthropic's HH-RLHF."""
    _, *parts = _SPEAKER.split(text)
    return [{"role": speaker, "content": said} for speaker, said in zip(parts[::2], parts[1::2], strict=True)]
