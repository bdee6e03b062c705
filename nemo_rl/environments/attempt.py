"""What a user's functions are given, and what they return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.records.reasoning import final_answer
from nemo_rl.records.trajectory import FinishReason


@dataclass(frozen=True)
class ToolCall:
    name: str  # empty if the call could not be read
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Attempt:
    """A response and its context. A reward returns a number, or named numbers to sum. A step returns a `Reply`."""

    messages: list[dict[str, Any]]  # the prompt, before the chat template
    response: str  # the latest response, with its reasoning
    finish_reason: FinishReason
    gold: str | None
    row: dict[str, Any]  # every column of the data set
    history: list[dict[str, Any]] = field(default_factory=list)  # the messages between the prompt and the response
    tool_calls: list[ToolCall] = field(default_factory=list)  # the calls in the response
    state: Any = None  # the `state` of the latest reply

    @property
    def answer(self) -> str:
        """The response after its reasoning. It is empty if the reasoning never ends."""
        return final_answer(self.response)


@dataclass(frozen=True)
class Reply:
    messages: Sequence[dict[str, Any]] = ()  # for the model to answer; without any, the episode ends
    reward: float | Mapping[str, float] = 0.0  # an episode's reward is the sum over its turns
    state: Any = None
    stop_strings: Sequence[str] | None = None  # these replace the recipe's for the next response


NO_REPLY = Reply()  # ends most episodes, and is worth recognising: checking a reply costs more than most rewards
