"""Chat templates want reasoning and tool calls in different forms. Trying a template shows which."""

import json
from collections.abc import Callable
from itertools import count

from nemo_rl.config.problems import RecipeError
from nemo_rl.data.chats import Message
from nemo_rl.data.conversations import REASONING
from nemo_rl.data.tokenizer import Tokenizer

QUESTION, ANSWER = "THE-QUESTION", "THE-ANSWER"
_THOUGHT, _TOOL = "THE-THOUGHT", "the_tool"
ASKING: Message = {"role": "user", "content": QUESTION}
ANSWERING: Message = {"role": "assistant", "content": ANSWER}
_CALL = {"id": "call00001", "type": "function", "function": {"name": _TOOL, "arguments": {"a": 1}}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
OPEN, CLOSE = "<think>", "</think>"


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._calls: Callable[[list[Message]], list[Message]] = list
        self._reads_reasoning = False
        forms = (list, _with_text_arguments, _with_names_in_ids)
        self._calls = next((form for form in forms if _TOOL in self.tried(form([ASKING, CALLING]))), list)
        inline = self.tried([ASKING, ANSWERING | {"content": f"{OPEN}{_THOUGHT}{CLOSE}{ANSWER}"}])
        # Such a template only renders history, in which the model's reasoning is dropped.
        self.strips_reasoning = ANSWER in inline and _THOUGHT not in inline
        in_a_field = self.tried([ASKING, ANSWERING | {REASONING[0]: _THOUGHT}])
        opens_it = self.tried([ASKING], add_generation_prompt=True).rstrip().endswith(OPEN)
        self._reads_reasoning = self.strips_reasoning or opens_it or _THOUGHT in in_a_field

    def tried(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """The template's text for a made-up chat, or nothing if it refuses that."""
        try:
            return self._tokenizer.render(self.adapted(messages), None, "", add_generation_prompt)
        except RecipeError:
            return ""

    def adapted(self, messages: list[Message], calls_before: int = 0) -> list[Message]:
        """`calls_before` counts the tool calls of earlier messages that are left out."""
        messages = [self._with_reasoning(own) if own["role"] == "assistant" else own for own in messages]
        return (
            _with_names_in_ids(messages, calls_before) if self._calls is _with_names_in_ids else self._calls(messages)
        )

    def _with_reasoning(self, message: Message) -> Message:
        content, reasoning = message["content"], message.get(REASONING[0])
        if not reasoning and self._reads_reasoning and CLOSE in content:
            reasoning, _, content = content.partition(CLOSE)
            reasoning, content = reasoning.strip().removeprefix(OPEN).strip(), content.lstrip("\n")
        return message | {"content": content} | (dict.fromkeys(REASONING, reasoning) if reasoning else {})


def _with_text_arguments(messages: list[Message]) -> list[Message]:
    """DeepSeek's templates join the arguments to other text."""

    def written(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [m | {"tool_calls": list(map(written, m["tool_calls"]))} if m.get("tool_calls") else m for m in messages]


def _with_names_in_ids(messages: list[Message], first_number: int = 0) -> list[Message]:
    """Kimi's templates show only a call's id, which is `functions.NAME:NUMBER`."""
    adapted, numbers = [], count(first_number)
    unanswered: list[tuple[str | None, str]] = []  # the last turn's ids, as written and as shown
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [(call.get("id"), f"functions.{call['function']['name']}:{next(numbers)}") for call in calls]
            renamed = [call | {"id": shown} for call, (_, shown) in zip(calls, unanswered, strict=True)]
            adapted.append(message | {"tool_calls": renamed})
        elif message["role"] == "tool" and unanswered:
            index = next((n for n, (own, _) in enumerate(unanswered) if own == message.get("tool_call_id")), 0)
            adapted.append(message | {"tool_call_id": unanswered.pop(index)[1]})
        else:
            adapted.append(message)
    return adapted
