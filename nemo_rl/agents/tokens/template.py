"""The chat template, applied to an agent's messages: to all of them, or only to those that follow a response."""

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from nemo_rl.agents.chat import RefusedRequest, assistant, tool_call
from nemo_rl.agents.tokens.calls import AnsweredCall
from nemo_rl.config.problems import RecipeError
from nemo_rl.data.chats import Message, Schemas, tool_name
from nemo_rl.data.conversations import Conversation
from nemo_rl.data.dialects import ANSWERING, ASKING, CLOSE, OPEN
from nemo_rl.data.prefix_tree import common_length
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.data.turns import Turns
from nemo_rl.records.trajectory import Tokens

# No message holds these by chance, and none reaches the tokens.
_END, _THOUGHT, _TOOL, _SPLIT = (f"x{uuid.uuid4().hex}" for _ in range(4))
_TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "", "parameters": {"properties": {}}}}]
_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # DeepSeek does not call its roles' tokens special
_PLACE = "the agent's messages"


def _calling(name: str, arguments: dict[str, Any], count: int = 1) -> Message:
    return assistant("", "", [tool_call("call00001", name, arguments)] * count)


_TOOL_USE = [_calling("f", {"a": 1}), {"role": "tool", "content": "1", "tool_call_id": "call00001"}]


class Template:
    """One serves all episodes. It raises `RefusedRequest` for messages that it cannot show to the model."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: Sequence[int]) -> None:
        self.tokenizer, self.stop_tokens = tokenizer, frozenset(stop_tokens)
        self._turns = Turns(tokenizer, stop_tokens)
        self._dialect = self._turns.dialect
        added = tokenizer.hf.added_tokens_decoder
        control = {n: own.content for n, own in added.items() if own.special or _CONTROL.fullmatch(own.content)}
        self.control_tokens = frozenset(control)
        texts = sorted(set(control.values()) - {OPEN, CLOSE})
        self._control = re.compile("|".join(re.escape(text) for text in texts if len(text) > 1) or "(?!)")
        self._prompts = WeakValueDictionary[str, Tokens]()
        self._closings: dict[bool, str] = {}

    def whole(self, messages: list[Message], tools: Schemas, limit: int) -> Tokens:
        """Equal prompts are one array, so that a group's is computed once. Far past `limit`, tokens are left out."""
        self._require_shown(messages, 0)
        text = self._render(self._as_text(messages), self._as_text(tools))
        if hidden := next((name for name in map(tool_name, tools) if name not in text), None):
            remedy = "Describe it in the system prompt, or set policy.tokenizer.chat_template."
            raise RefusedRequest("tools", f"The chat template does not show the tool {hidden} to the model. {remedy}")
        if (tokens := self._prompts.get(text)) is None:
            tokens = self.tokens(text, limit)
            if not len(tokens):
                raise RefusedRequest("messages", "The chat template renders them as nothing.")
            if len(tokens) < limit:
                self._prompts[text] = tokens
        return tokens

    def after(self, parent: AnsweredCall, messages: list[Message]) -> str | None:
        """What follows the parent's reply. None if only rendering all the messages can tell."""
        known = parent.length
        self._require_shown(messages, known)
        if self._moves_system_messages and any(message["role"] == "system" for message in messages[known:]):
            return None
        _, is_marked, text = self._render(*self._window(parent, messages)).rpartition(_END)
        closing = self._closing(len(messages[known - 1].get("tool_calls", ())))
        return text[len(closing) :] if is_marked and text.startswith(closing) and _TOOL not in text else None

    def rewrites(self, parent: AnsweredCall, messages: list[Message]) -> bool:
        """Whether the new messages make the template drop earlier reasoning, or a part of the generation prompt."""
        window, shown, calls_before = self._window(parent, messages)
        reply = len(window) - (len(messages) - parent.length) - 1
        if parent.has_reasoning:
            window[reply] |= {"reasoning_content": _THOUGHT}
        text, context = (self._render(own, shown, calls_before) for own in (window, window[:reply]))
        return not text.startswith(context) or (parent.has_reasoning and _THOUGHT not in text)

    def opening_of_call(self, name: str | None) -> Tokens:
        """The tokens with which every call of that tool begins, or every call of any tool."""
        name = self._as_text(name)
        calls = [_calling(name or "a", {"a": 1}), _calling(name or "z", {})]
        first, second = (self.tokens(self._written(call)) for call in calls)
        return first[: common_length(first, second)]

    def opening_of_answer(self, text: str, limit: int) -> Tokens:
        return self.tokens(self._before_an_answer + self._as_text(text), limit)

    def tokens(self, text: str, limit: int | None = None) -> Tokens:
        parts, size = [], 0
        with refusing("messages"):
            for part in text.split(_SPLIT):
                parts.append(self.tokenizer.at_most_about(limit, part, _PLACE))
                if limit and (size := size + len(parts[-1])) > 2 * limit:
                    break
        return np.concatenate(parts)

    def _window(self, parent: AnsweredCall, messages: list[Message]) -> tuple[list[Message], Schemas, int]:
        """A short chat that ends like the real one, its tools, and the number of tool calls that it leaves out.

        It keeps what templates carry from one message to another: whether a system message came first, whether a tool
        has answered before (DeepSeek), the number of calls so far (Kimi), and the last calls' names (gpt-oss).
        """
        known, calls_before, tools = parent.length, parent.calls_before, parent.tools
        window = [messages[0] | {"content": "S"}] * (messages[0]["role"] == "system") + [ASKING]
        if calls_before:
            window += _TOOL_USE
        reply: Message = {"role": "assistant", "content": _END}
        if calls := messages[known - 1].get("tool_calls"):
            marked = [call | {"function": call["function"] | {"arguments": {"a": _END}}} for call in calls]
            reply |= {"content": "", "tool_calls": marked}
        return window + self._as_text([reply, *messages[known:]]), _TOOLS * bool(tools), max(0, calls_before - 1)

    def _closing(self, calls: int) -> str:
        """What a model writes between its last argument and its stop token."""
        if calls and (calls > 1) not in self._closings:
            turns = _calling("f", {"a": _END}, min(calls, 2)), ANSWERING | {"content": _END}
            of_calls, of_answer = (self._written(turn).rpartition(_END)[2] for turn in turns)
            self._closings[calls > 1] = of_calls.removesuffix(of_answer)
        return self._closings[calls > 1] if calls else ""

    @cached_property
    def _before_an_answer(self) -> str:
        return self._written(ANSWERING | {"content": _END}).partition(_END)[0]

    def _written(self, message: Message) -> str:
        with refusing("messages"):
            return next(self._turns.of(Conversation([ASKING, message], (1,), _TOOLS, _PLACE), [1])).text

    def _require_shown(self, messages: list[Message], start: int) -> None:
        for index, message in enumerate(messages[start:], start):
            kind = "later system" if index and message["role"] == "system" else message["role"]
            if kind in self._left_out:
                raise RefusedRequest(
                    "messages", f"The chat template leaves out {kind} messages, such as message {index}."
                )

    @cached_property
    def _left_out(self) -> set[str]:
        """What the template drops without a word. What it raises an error for is refused with that error."""
        system, result = {"role": "system", "content": _TOOL}, _TOOL_USE[1] | {"content": _TOOL}
        chats = {
            "system": [system, ASKING],
            "later system": [ASKING, ANSWERING, system, ASKING],
            "tool": [ASKING, _TOOL_USE[0], result],
        }
        texts = {kind: self._dialect.tried(chat) for kind, chat in chats.items()}
        return {kind for kind, text in texts.items() if text and _TOOL not in text}

    @cached_property
    def _moves_system_messages(self) -> bool:
        chat = [ASKING, ANSWERING | {"content": _END}, {"role": "system", "content": _TOOL}, ASKING]
        return _TOOL in self._dialect.tried(chat).partition(_END)[0]

    def _render(self, messages: list[Message], tools: Schemas, calls_before: int = 0) -> str:
        with refusing("messages"):
            return self.tokenizer.render(self._dialect.adapted(messages, calls_before), tools, _PLACE)

    def _as_text(self, value: Any) -> Any:
        """Splits whatever spells a special token, so that a file or a web page cannot end a turn or open one."""
        if isinstance(value, str):
            return self._control.sub(lambda found: found[0][0] + _SPLIT + found[0][1:], value)
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(child) for key, child in value.items()}
        return list(map(self._as_text, value)) if isinstance(value, list) else value


@contextmanager
def refusing(parameter: str) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise RefusedRequest(parameter, f"policy.tokenizer.chat_template: {error.problems[0].cause}") from None
