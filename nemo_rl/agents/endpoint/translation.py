"""What the three APIs share on their way to a `ChatRequest`, so that a conversation reads the same in each."""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nemo_rl.agents.chat import ChatRequest, RefusedRequest
from nemo_rl.agents.endpoint.fields import NUMBER, Fields, Json, each, parse, within
from nemo_rl.data.chats import Message, Schemas, tool_name
from nemo_rl.generation.limits import STOP_CHARACTERS, STOP_STRINGS, TEMPERATURE

SAMPLING = {"temperature": NUMBER, "top_p": NUMBER, "top_k": int}
TEXT_PART = Fields(
    {"text": str},
    no_effect="type cache_control prompt_cache_breakpoint parsed parsed_output",
    only={"annotations": [[]], "citations": [[]], "logprobs": [[]]},
)
_TEXT_PARTS = {"text", "input_text", "output_text", "reasoning_text", "summary_text"}
_CHOICES = ("auto", "none", "required")


def text_of(owner: Json, name: str, separator: str = "\n") -> str:
    """A field that is a string, or a list of text parts."""
    value = owner.get(name)
    return value if type(value) is str else separator.join(each(owner, name, part_text))


def part_text(part: Any) -> str:
    if type(part) is dict and str(kind := part.get("type")) not in _TEXT_PARTS:
        raise RefusedRequest("type", f"This endpoint supports only text, and not {kind!r:.60}.")
    return TEXT_PART.check(part)["text"]


def tool_result(call_id: str, content: str) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def read_arguments(call: Json) -> Json:
    return parse(call["arguments"] or "{}", "arguments")


def write_arguments(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def tool_schema(tool: Json, parameters: str = "parameters") -> Json:
    """Templates print it, so its keys have one order. They also read all three, so none is left out."""
    schema = tool.get(parameters) or {"type": "object", "properties": {}}
    function = {"name": tool["name"], "description": tool.get("description") or "", "parameters": schema}
    return {"type": "function", "function": function}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def chat_request(
    body: Json, messages: list[Message], tools: Schemas, max_tokens: str, stop: str | None = None
) -> ChatRequest:
    """`max_tokens` and `stop` are the API's names for those fields."""
    if not messages:
        raise RefusedRequest("messages", "There must be at least one message.")
    if body.get(max_tokens) is not None and body[max_tokens] < 1:
        raise RefusedRequest(max_tokens, "It must be at least 1.")
    if not 0 <= (body.get("temperature") or 0) <= TEMPERATURE:
        raise RefusedRequest("temperature", f"It must be from 0 to {TEMPERATURE}.")
    if body.get("top_p") is not None and not 0 < body["top_p"] <= 1:
        raise RefusedRequest("top_p", "It must be above 0, and at most 1.")
    return ChatRequest(
        messages,
        tools,
        max_tokens=body.get(max_tokens),
        stop=_stop_strings(stop, body.get(stop) or []) if stop else (),
        temperature=body.get("temperature"),
        top_p=body.get("top_p"),
        top_k=body.get("top_k"),
    )


def _stop_strings(name: str, value: str | Sequence[Any]) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else tuple(value)
    if len(strings) > STOP_STRINGS or not all(type(one) is str and 0 < len(one) <= STOP_CHARACTERS for one in strings):
        raise RefusedRequest(name, f"Give at most {STOP_STRINGS} strings, each of 1 to {STOP_CHARACTERS} characters.")
    return strings


def with_openai_choice(request: ChatRequest, body: Json, read_tool: Callable[[Any], Json]) -> ChatRequest:
    if isinstance(body.get("tool_choice"), str):
        return with_choice(request, body["tool_choice"], None)
    forced = within(body, "tool_choice", read_tool)
    return with_choice(request, None, tool_name(forced) if forced else None)


def with_choice(request: ChatRequest, choice: str | None, forced: str | None) -> ChatRequest:
    if forced is not None:
        if forced not in map(tool_name, request.tools):
            raise RefusedRequest("tool_choice", f"No tool is named {forced!r:.60}.")
        return replace(request, tool_choice="function", forced_tool=forced)
    if choice is not None and choice not in _CHOICES:
        raise RefusedRequest("tool_choice", f"It must be {', '.join(_CHOICES)} or one function.")
    if choice == "required" and not request.tools:
        raise RefusedRequest("tool_choice", "It requires a call, but there are no tools.")
    return replace(request, tool_choice=choice) if choice else request
