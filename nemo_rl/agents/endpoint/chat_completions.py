"""OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator
from typing import Any

from nemo_rl.agents.chat import ChatRequest, ChatResponse, assistant, tool_call
from nemo_rl.agents.endpoint import translation as shared
from nemo_rl.agents.endpoint.call import Call, Reply
from nemo_rl.agents.endpoint.fields import TEXT, Fields, Json, each, one_of, within
from nemo_rl.data.chats import Message

OPENAI_NO_EFFECT = (
    "model user metadata safety_identifier service_tier prompt_cache_key prompt_cache_options prompt_cache_retention"
)
FUNCTION = Fields({"name": str}, {"description": str, "parameters": dict}, "type strict")

_REQUEST = Fields(
    {"messages": list},
    {"tools": list, "tool_choice": (str, dict), "parallel_tool_calls": bool, "stream": bool, "stream_options": dict}
    | {"max_tokens": int, "max_completion_tokens": int, "stop": TEXT, **shared.SAMPLING},
    f"{OPENAI_NO_EFFECT} store seed prediction reasoning_effort verbosity",
    {
        "n": [1],
        "logprobs": [False],
        "top_logprobs": [0],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
    }
    | {"frequency_penalty": [0], "presence_penalty": [0], "logit_bias": [{}]},
)
_STREAM_OPTIONS = Fields(optional={"include_usage": bool}, no_effect="include_obfuscation")
_ROLES = dict.fromkeys(("system", "developer", "user"), Fields({"content": TEXT}, {"name": str}, "role cache_control"))
_ROLES["tool"] = Fields({"tool_call_id": str}, {"content": TEXT, "name": str}, "role cache_control")
_ROLES["assistant"] = Fields(
    optional={"content": TEXT, "reasoning_content": str, "reasoning": str, "tool_calls": list},
    no_effect="role name cache_control parsed provider_specific_fields",  # clients add the last two to a reply
    only={"annotations": [[]], "refusal": [""]},
)
_CALL = {"function": Fields({"id": str, "function": dict}, no_effect="type index")}
_CALLED = Fields({"name": str, "arguments": str}, no_effect="parsed_arguments")
_TOOL = {"function": Fields({"function": dict}, no_effect="type cache_control")}


async def create(call: Call) -> Reply:
    body = _REQUEST.check(call.body)
    options = within(body, "stream_options", _STREAM_OPTIONS.check) or {}
    completion = _completion(call, await call.complete(_request(call), body.get("parallel_tool_calls") is not False))
    return list(_chunks(completion, bool(options.get("include_usage")))) if body.get("stream") else completion


def _request(call: Call) -> ChatRequest:
    body = call.body
    messages = call.histories.messages(
        __name__, body["messages"], lambda start: each(body, "messages", _message, start)
    )
    max_tokens = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    request = shared.chat_request(body, messages, each(body, "tools", _tool), max_tokens, "stop")
    return shared.with_openai_choice(request, body, _tool)


def _message(message: Any) -> Message:
    role = one_of(_ROLES, message, "role")
    if role == "assistant":
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        return assistant(shared.text_of(message, "content", ""), reasoning, each(message, "tool_calls", _call))
    text = shared.text_of(message, "content")
    if role == "tool":
        read = shared.tool_result(message["tool_call_id"], text)
    else:
        read = {"role": "user" if role == "user" else "system", "content": text}
    return read | {"name": message["name"]} if message.get("name") else read


def _call(call: Any) -> Json:
    one_of(_CALL, call, default="function")
    arguments = within(call, "function", lambda function: shared.read_arguments(_CALLED.check(function)))
    return tool_call(call["id"], call["function"]["name"], arguments or {})


def _tool(tool: Any) -> Json:
    one_of(_TOOL, tool)
    within(tool, "function", FUNCTION.check)
    return shared.tool_schema(tool["function"])


def _completion(call: Call, response: ChatResponse) -> Json:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": shared.write_arguments(c.arguments)}}
        for c in response.tool_calls
    ]
    message = assistant(response.content, response.reasoning, calls)
    if calls and not response.content:
        message["content"] = None
    reason = "tool_calls" if calls and response.finish_reason == "stop" else response.finish_reason
    return {
        "id": shared.new_id("chatcmpl-"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": call.model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": response.prompt_tokens,
            "completion_tokens": response.completion_tokens,
            "total_tokens": response.prompt_tokens + response.completion_tokens,
        },
    }


def _chunks(completion: Json, include_usage: bool) -> Iterator[Json | str]:
    choice = completion["choices"][0]
    message = choice["message"]
    empty: Json = completion | {"object": "chat.completion.chunk", "choices": [], "usage": None}

    def chunk(delta: Json, reason: str | None = None) -> Json:
        return empty | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}]}

    yield chunk({"role": "assistant", "content": None if message["content"] is None else ""})
    for name in ("reasoning_content", "content"):
        if message.get(name):
            yield chunk({name: message[name]})
    for index, call in enumerate(message.get("tool_calls", ())):
        yield chunk({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
        yield chunk({"tool_calls": [{"index": index, "function": {"arguments": call["function"]["arguments"]}}]})
    yield chunk({}, choice["finish_reason"])
    if include_usage:
        yield empty | {"usage": completion["usage"]}
    yield "[DONE]"
