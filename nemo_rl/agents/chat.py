"""A call of an agent, in one form for every API. The endpoint translates to it, and an episode's session answers it."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from nemo_rl.data.chats import Message, Schemas
from nemo_rl.records.trajectory import FinishReason


@dataclass(frozen=True)
class ChatRequest:
    """A setting that is None was not given."""

    # As chat templates take them: `content` is text, and an assistant's may have `reasoning_content` and `tool_calls`,
    # whose `arguments` are a mapping. A tool's result has `tool_call_id`. Requests share these, so none is changed.
    messages: list[Message]
    tools: Schemas = field(default_factory=list)  # as Chat Completions writes them
    tool_choice: str = "auto"  # or "none", "required" or "function"
    forced_tool: str | None = None  # with "function"
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    is_retry: bool = False  # the SDK says that it has sent this request before


@dataclass(frozen=True)
class ChatToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ChatResponse:
    content: str
    reasoning: str
    tool_calls: list[ChatToolCall]
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    stop_string: str | None = None  # the one of the request's that ended it

    def as_message(self, prefill: str = "") -> Message:
        calls = [tool_call(call.id, call.name, call.arguments) for call in self.tool_calls]
        return assistant(prefill + self.content, self.reasoning, calls)


def assistant(content: str, reasoning: str, calls: list[Message]) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def tool_call(call_id: str, name: str, arguments: dict[str, Any]) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class RefusedRequest(Exception):
    """A request that cannot be answered as it asks. The agent gets the message as its API's error 400."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(message)
        self.parameter = parameter


class ContextFull(Exception):
    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(tokens, limit)
        self.tokens = tokens
        self.limit = limit


class Session(Protocol):
    """The policy, as one episode's agent sees it."""

    async def complete(self, request: ChatRequest) -> ChatResponse:
        """It is cancelled if the client hangs up, and that response is then not trained."""

    def count_tokens(self, request: ChatRequest) -> int: ...
