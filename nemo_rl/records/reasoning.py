"""Telling a response's final answer from its reasoning, by its text alone."""

import re
from functools import cache, lru_cache
from typing import Any

from nemo_rl.records.trajectory import Tokens

_KEPT = re.compile(r"</?think>|<\|(?:channel|message)\|>|tool.call|tool.sep|arg_(?:key|value)|DSML")
_HARMONY = {"<|start|>", "<|end|>", "<|constrain|>"}  # within a response of gpt-oss; others end a turn with `<|end|>`
_MARK = re.compile(r"</?think>|<\|channel\|>")
_FINAL_CHANNEL = re.compile(r"\s*final\b.*?<\|message\|>(.*?)(?:<\|(?:end|return)\|>|\Z)", re.DOTALL)
_OPENING = re.compile(r"(?:<think>|<\|channel\|>\w+<\|message\|>)\s*\Z")
_LONGEST_OPENING = 16  # in tokens


def final_answer(response: str) -> str:
    """What follows the reasoning. It is empty if the reasoning never ends."""
    marks = list(_MARK.finditer(response))
    if not marks:
        return response
    mark, rest = marks[-1][0], response[marks[-1].end() :]
    if mark == "</think>":
        return rest.lstrip()
    final = _FINAL_CHANNEL.match(rest) if mark == "<|channel|>" else None
    return final[1] if final else ""


def opening_of(tokenizer: Any, context: Tokens) -> str:
    """The mark with which the chat template has begun the response's reasoning, as GLM's does; or nothing."""
    return _opening(tokenizer, tuple(context[-_LONGEST_OPENING:].tolist()))


def response_text(tokenizer: Any, tokens: Tokens) -> str:
    """Without special tokens, but for those that mark reasoning and tool calls."""
    hidden = _hidden_tokens(tokenizer)
    return str(tokenizer.decode([token for token in tokens.tolist() if token not in hidden]))


@lru_cache(maxsize=4096)
def _opening(tokenizer: Any, tail: tuple[int, ...]) -> str:
    found = _OPENING.search(tokenizer.decode(list(tail)))
    return found[0] if found else ""


@cache
def _hidden_tokens(tokenizer: Any) -> frozenset[int]:
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    special.update(tokenizer.all_special_ids)
    names = {index: tokenizer.convert_ids_to_tokens(index) for index in special}
    kept = _HARMONY if "<|channel|>" in names.values() else set()
    return frozenset(index for index, name in names.items() if not (name in kept or _KEPT.search(name)))
