"""OpenAI's Responses API."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from nemo_rl.agents.chat import ChatRequest, ChatResponse, RefusedRequest
from nemo_rl.agents.endpoint import translation as shared
from nemo_rl.agents.endpoint.call import Call, Reply
from nemo_rl.agents.endpoint.chat_completions import FUNCTION, OPENAI_NO_EFFECT
from nemo_rl.agents.endpoint.fields import TEXT, Fields, Json, each, one_of, within
from nemo_rl.agents.endpoint.response_items import read_input
from nemo_rl.data.chats import Message

_REQUEST = Fields(
    {},
    {"input": TEXT, "instructions": str, "previous_response_id": str, "store": bool, "stream": bool, "text": dict}
    | {"tools": list, "tool_choice": (str, dict), "parallel_tool_calls": bool, "max_output_tokens": int}
    | {"include": list, **shared.SAMPLING},
    f"{OPENAI_NO_EFFECT} client_metadata reasoning stream_options max_tool_calls",
    {"background": [False], "truncation": ["disabled"], "top_logprobs": [0]},
)
_TEXT = Fields(no_effect="verbosity", only={"format": [{"type": "text"}]})
_TOOL = {"function": FUNCTION}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "previous_response_id", "temperature", "top_p")


async def create(call: Call) -> Reply:
    body = _REQUEST.check(call.body)
    within(body, "text", _TEXT.check)
    if "message.output_text.logprobs" in (body.get("include") or ()):
        raise RefusedRequest("include", "This endpoint does not return log-probabilities.")
    if not (messages := _conversation(call)):
        raise RefusedRequest("input", "There must be at least one item.")
    answer = await call.complete(_request(body, messages), body.get("parallel_tool_calls") is not False)
    response = _response(call, answer)
    call.stored.add_output(response["id"], response["output"])
    if body.get("store") is not False:
        call.stored.add_conversation(response["id"], [*messages, answer.as_message()])
    if not body.get("stream"):
        return response
    return [event | {"sequence_number": number} for number, event in enumerate(_events(response))]


def _conversation(call: Call) -> list[Message]:
    items = call.body.get("input")
    previous = call.body.get("previous_response_id")
    earlier = call.stored.conversation(previous) if previous else []
    if isinstance(items, str):
        return [*earlier, {"role": "user", "content": items}]
    return earlier + call.histories.messages(__name__, items or [], partial(read_input, call.body, call.stored))


def _request(body: Json, messages: list[Message]) -> ChatRequest:
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    request = shared.chat_request(body, system + messages, each(body, "tools", _tool), "max_output_tokens")
    return shared.with_openai_choice(request, body, _tool)


def _tool(tool: Any) -> Json:
    one_of(_TOOL, tool)
    return shared.tool_schema(tool)


def _response(call: Call, response: ChatResponse) -> Json:
    body = call.body
    is_cut = response.finish_reason == "length"
    return {name: body.get(name) for name in _ECHOED} | {
        "id": shared.new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": call.model,
        "status": "incomplete" if is_cut else "completed",
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": list(_output(response, "incomplete" if is_cut else "completed")),
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": {
            "input_tokens": response.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": response.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": response.prompt_tokens + response.completion_tokens,
        },
    }


def _output(response: ChatResponse, status: str) -> Iterator[Json]:
    if response.reasoning:
        content = [{"type": "reasoning_text", "text": response.reasoning}]
        yield {"type": "reasoning", "id": shared.new_id("rs_"), "summary": [], "content": content}
    if response.content or not response.tool_calls:
        parts = [{"type": "output_text", "text": response.content, "annotations": []}]
        yield {"type": "message", "id": shared.new_id("msg_"), "role": "assistant", "status": status, "content": parts}
    for call in response.tool_calls:
        called = {"call_id": call.id, "name": call.name, "arguments": shared.write_arguments(call.arguments)}
        yield {"type": "function_call", "id": shared.new_id("fc_"), "status": "completed", **called}


def _events(response: Json) -> Iterator[Json]:
    started: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield {"type": "response.created", "response": started}
    yield {"type": "response.in_progress", "response": started}
    for index, item in enumerate(response["output"]):
        emptied: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        added = item | emptied | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": index, "item": added}
        yield from (event | {"output_index": index, "item_id": item["id"]} for event in _item_events(item))
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def _item_events(item: Json) -> Iterator[Json]:
    if item["type"] == "function_call":
        yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
        yield {"type": "response.function_call_arguments.done", "name": item["name"], "arguments": item["arguments"]}
        return
    part = item["content"][0]
    yield {"type": "response.content_part.added", "content_index": 0, "part": part | {"text": ""}}
    yield {"type": f"response.{part['type']}.delta", "content_index": 0, "delta": part["text"], "logprobs": []}
    yield {"type": f"response.{part['type']}.done", "content_index": 0, "text": part["text"], "logprobs": []}
    yield {"type": "response.content_part.done", "content_index": 0, "part": part}
