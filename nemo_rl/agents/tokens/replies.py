"""What an agent is told of a response, and what the episode's record keeps of its calls."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl.agents.tokens.calls import AnsweredCall
from nemo_rl.agents.tokens.template import Template
from nemo_rl.data.chats import tool_name
from nemo_rl.records.trajectory import Tokens


@dataclass(frozen=True)
class Cut:
    """A response without its stop token, or without the agent's stop string and what followed that."""

    tokens: int
    rest: str = ""  # the text before the stop string, in the token in which that begins
    stop_string: str | None = None


def cut_at_stop(template: Template, tokens: Tokens, stop_strings: Sequence[str]) -> Cut:
    decode, ids = template.tokenizer.hf.decode, tokens.tolist()
    size = len(ids) - (ids[-1] in template.stop_tokens)
    text = decode(ids[:size]) if stop_strings else ""
    if not (found := [(text.index(string), string) for string in stop_strings if string in text]):
        return Cut(size)
    start, string = min(found)
    while not text[:start].startswith(before := decode(ids[:size])):
        size -= 1
    return Cut(size, text[len(before) : start], string)


def without_prefill(content: str, prefill: str) -> str:
    """The parser may have stripped the content, and so the prefill's outer whitespace."""
    forms = prefill, prefill.lstrip(), prefill.strip()
    return content.removeprefix(next(filter(content.startswith, forms), ""))


def logged_messages(calls: Sequence[AnsweredCall]) -> list[dict[str, Any]]:
    """Each call's new messages and its response as sampled. The first message of a branch says why it is one."""
    messages: list[dict[str, Any]] = []
    for index, call in enumerate(calls):
        own = [*call.added[:-1], {"role": "assistant", "content": call.text}]
        if index and (call.reason or call.parent is not calls[index - 1]):
            otherwise = "it continues an earlier call" if call.parent else "a parallel call"
            own[0] = own[0] | {"branch": call.reason or otherwise}
        messages += own
    return messages


def tool_counts(calls: Sequence[AnsweredCall]) -> Counter[str]:
    counts = Counter(tool_calls=0, invalid_tool_calls=0)
    for call in calls:
        names = [own.name for own in call.response.tool_calls]
        unknown = sum(name not in map(tool_name, call.tools) for name in names)
        counts.update(tool_calls=len(names) + call.malformed_calls, invalid_tool_calls=unknown + call.malformed_calls)
    return counts
