"""Finding the earlier call that a request continues, by its messages, and saying why it continues none."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import eq
from typing import Any, NamedTuple, Self

from nemo_rl.agents.chat import ChatResponse
from nemo_rl.agents.tokens.seeds import Draw
from nemo_rl.agents.tokens.tree import Prefix
from nemo_rl.data.chats import Message, Schemas, shared_length, without_nulls
from nemo_rl.data.dialects import CLOSE, OPEN

AGAIN = "the same messages again"


class NormalisedMessage(NamedTuple):
    """What is left of a message when clients have re-serialised it: no ids, reasoning, nulls or outer whitespace."""

    role: str
    content: str
    calls: Sequence[tuple[str, Any]] = ()

    @classmethod
    def of(cls, message: Message) -> Self:
        content = message["content"].strip()
        if message["role"] != "assistant":
            return cls(message["role"], content)
        if content.startswith(OPEN) and CLOSE in content:
            content = content.partition(CLOSE)[2].lstrip()
        functions = (call["function"] for call in message.get("tool_calls", ()))
        return cls("assistant", content, [(own["name"], without_nulls(own["arguments"])) for own in functions])


@dataclass(eq=False)
class AnsweredCall:
    parent: "AnsweredCall | None"
    tools: Schemas
    added: list[Message]  # what followed the parent's reply, and then its own reply
    response: ChatResponse
    text: str  # as it was sampled
    malformed_calls: int
    turn: Prefix  # the end of what the agent was told: before the stop token or the stop string
    rest: str  # what it was told of the token in which the stop string began
    has_reasoning: bool  # in it, or earlier on its path
    reason: str
    draw: Draw
    normalised: list[NormalisedMessage] = field(init=False)
    length: int = field(init=False)  # in messages, from the first
    calls_before: int = field(init=False)  # the tool calls in the messages before its reply

    def __post_init__(self) -> None:
        self.normalised = list(map(NormalisedMessage.of, self.added))
        self.length = len(self.added) + (self.parent.length if self.parent else 0)
        self.calls_before = sum(len(message.calls) for message in self.normalised[:-1])
        if self.parent:
            self.calls_before += self.parent.calls_before + len(self.parent.normalised[-1].calls)


class Calls:
    def __init__(self) -> None:
        self.answered: list[AnsweredCall] = []
        self._children = defaultdict[AnsweredCall | None, list[AnsweredCall]](list)  # apart, as in `TokenTree`
        self._unanswered: list[tuple[Schemas, list[NormalisedMessage]]] = []  # the calls in flight that continue none
        self._last_messages: list[Message] = []
        self._last_matches: list[AnsweredCall] = []

    def add(self, call: AnsweredCall) -> None:
        self.answered.append(call)
        self._children[call.parent].append(call)

    @contextmanager
    def in_flight(self, parent: AnsweredCall | None, messages: list[Message], tools: Schemas) -> Iterator[None]:
        """Lets `divergence` tell apart sub-agents that start at once."""
        entries = (
            [] if parent else [(tools, [*map(NormalisedMessage.of, messages), NormalisedMessage("assistant", "")])]
        )
        self._unanswered += entries
        try:
            yield
        finally:
            for entry in entries:
                self._unanswered.remove(entry)

    def continued_by(self, messages: list[Message], tools: Schemas) -> AnsweredCall | None:
        """The call whose messages and reply are the longest prefix. Among equal ones, ids and reasoning decide."""
        matches = list(self._last_matches)  # most requests extend the last one, and the search goes on from there
        if not (matches and matches[0].tools == tools and messages[: len(self._last_messages)] == self._last_messages):
            matches = []
        pending = [child for call in matches for child in self._children[call]]
        if not matches:
            pending = [call for call in self._children[None] if call.tools == tools]
        while pending:
            call = pending.pop()
            own = messages[call.length - len(call.normalised) : call.length]
            if len(own) == len(call.normalised) and all(map(eq, call.normalised, map(NormalisedMessage.of, own))):
                matches.append(call)
                pending += self._children[call]
        longest = max((call.length for call in matches), default=0)
        equal = [call for call in matches if call.length == longest]
        self._last_messages, self._last_matches = messages[:longest], equal
        return max(equal, key=lambda call: _likeness(call, messages)) if len(equal) > 1 else next(iter(equal), None)

    def divergence(self, parent: AnsweredCall | None, messages: list[Message], tools: Schemas) -> str:
        """How the messages after the parent's reply differ from the nearest that followed it before."""
        siblings = [(call.tools, call.normalised) for call in self._children[parent]] + (
            [] if parent else self._unanswered
        )
        if not siblings:
            return ""
        added = list(map(NormalisedMessage.of, messages))
        its_tools, nearest = max(siblings, key=lambda sibling: shared_length(sibling[1], added))
        shared = shared_length(nearest, added)
        number = 1 + shared + (parent.length if parent else 0)
        if number == 1 and "system" in (added[0].role, nearest[0].role):
            return "another system prompt"
        if its_tools != tools:
            return "other tools"
        if shared == len(added):
            return AGAIN if shared == len(nearest) - 1 else "fewer messages"
        if added[shared].role == "assistant" and shared == len(nearest) - 1:
            return f"message {number} is an edited reply"
        return f"message {number} ({added[shared].role}) differs"


def _likeness(last: AnsweredCall, messages: list[Message]) -> tuple[int, int]:
    same, used = 0, 0
    call: AnsweredCall | None = last
    while call:
        ours, theirs = call.added[-1], messages[call.length - 1]
        same += _ids(ours) == _ids(theirs)
        same += call.response.reasoning.strip() == theirs.get("reasoning_content", "").strip()
        used += call.draw.is_used
        call = call.parent
    return same, used


def _ids(message: Message) -> list[str]:
    return [call.get("id") for call in message.get("tool_calls", ())]
