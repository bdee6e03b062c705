"""Anthropic's Messages API."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby
from typing import Any

from nemo_rl.agents.chat import ChatRequest, ChatResponse, RefusedRequest, assistant, tool_call
from nemo_rl.agents.endpoint import translation as shared
from nemo_rl.agents.endpoint.call import Call, Reply
from nemo_rl.agents.endpoint.fields import TEXT, Fields, Json, each, one_of, within
from nemo_rl.data.chats import Message

_REQUEST = Fields(
    {"messages": list},
    {"system": TEXT, "tools": list, "tool_choice": dict, "thinking": dict, "stream": bool, "max_tokens": int}
    | {"stop_sequences": list, "output_config": dict, "context_management": dict, **shared.SAMPLING},
    "model metadata cache_control service_tier speed inference_geo diagnostics",
)
_THINKING = Fields({"type": str}, no_effect="budget_tokens display")
_OUTPUT_CONFIG = Fields(no_effect="effort")
_CONTEXT_MANAGEMENT = Fields(optional={"edits": list})
_EDITS = {"clear_thinking_20251015": Fields(no_effect="type keep")}
_TOOL = {
    "custom": Fields(
        {"name": str},
        {"description": str, "input_schema": dict},
        "type strict cache_control eager_input_streaming",
        {"defer_loading": [False], "allowed_callers": [["direct"]]},
    )
}
_CHOICES = dict.fromkeys(("auto", "any", "none"), Fields({"type": str}, {"disable_parallel_tool_use": bool}))
_CHOICES["tool"] = Fields({"type": str, "name": str}, {"disable_parallel_tool_use": bool})
_BLOCKS = {
    "system": {"text": shared.TEXT_PART},
    "user": {
        "text": shared.TEXT_PART,
        "tool_result": Fields({"tool_use_id": str}, {"content": TEXT}, "type cache_control is_error"),
    },
    "assistant": {
        "text": shared.TEXT_PART,
        "thinking": Fields({"thinking": str}, no_effect="type signature cache_control"),
        "tool_use": Fields({"id": str, "name": str, "input": dict}, no_effect="type cache_control caller"),
    },
}
_ROLES = dict.fromkeys(_BLOCKS, Fields({"content": TEXT}, no_effect="role"))
# A harness's note to Anthropic's billing. It differs in every request, so no two prompts would share a prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"


async def create(call: Call) -> Reply:
    request = _request(call)
    choice = call.body.get("tool_choice") or {}
    message = _reply(call, await call.complete(request, not choice.get("disable_parallel_tool_use")))
    return list(_events(message)) if call.body.get("stream") else message


async def count_tokens(call: Call) -> Reply:
    return {"input_tokens": call.session.count_tokens(_request(call))}


def _request(call: Call) -> ChatRequest:
    body = _REQUEST.check(call.body)
    within(body, "thinking", _THINKING.check)
    within(body, "output_config", _OUTPUT_CONFIG.check)
    within(body, "context_management", _check_edits)
    choice = within(body, "tool_choice", lambda choice: one_of(_CHOICES, choice))
    if not body["messages"]:
        raise RefusedRequest("messages", "There must be at least one message.")
    messages = _system(body) + call.histories.messages(__name__, body["messages"], partial(_read_from, body))
    request = shared.chat_request(body, messages, each(body, "tools", _tool), "max_tokens", "stop_sequences")
    forced = body["tool_choice"]["name"] if choice == "tool" else None
    return shared.with_choice(request, "required" if choice == "any" else choice, forced)


def _check_edits(management: Json) -> None:
    each(_CONTEXT_MANAGEMENT.check(management), "edits", lambda edit: one_of(_EDITS, edit))


def _tool(tool: Any) -> Json:
    one_of(_TOOL, tool, default="custom")
    return shared.tool_schema(tool, "input_schema")


def _system(body: Json) -> list[Message]:
    parts = [body["system"]] if isinstance(body.get("system"), str) else each(body, "system", shared.part_text)
    text = "\n".join(part for part in parts if not part.startswith(_BILLING_HEADER))
    return [{"role": "system", "content": text}] if text else []


def _read_from(body: Json, start: int) -> list[Message]:
    return list(_conversation(each(body, "messages", _role_and_blocks, start)))


def _role_and_blocks(message: Any) -> tuple[str, list[Json]]:
    role = one_of(_ROLES, message, "role")
    if isinstance(content := message["content"], str) or not content:
        return role, [{"type": "text", "text": content or ""}]
    variants = _BLOCKS[role]

    def read(block: Any) -> Json:
        is_a_result = one_of(variants, block) == "tool_result"
        return block | {"content": shared.text_of(block, "content")} if is_a_result else block

    return role, each(message, "content", read)


def _conversation(messages: list[tuple[str, list[Json]]]) -> Iterator[Message]:
    for role, run in groupby(messages, lambda message: message[0]):
        if role == "assistant":  # in this API, several in a row are one turn
            yield _assistant(chain.from_iterable(blocks for _, blocks in run))
            continue
        for _, blocks in run:
            for kind, alike in groupby(blocks, lambda block: block["type"]):
                if kind == "text":
                    yield {"role": role, "content": "\n".join([block["text"] for block in alike])}
                else:
                    yield from [shared.tool_result(block["tool_use_id"], block["content"]) for block in alike]


def _assistant(blocks: Iterator[Json]) -> Message:
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    calls = []
    for block in blocks:
        if (kind := block["type"]) == "tool_use":
            calls.append(tool_call(block["id"], block["name"], block["input"]))
        else:
            texts[kind].append(block[kind])
    return assistant("".join(texts["text"]), "".join(texts["thinking"]), calls)


def _reply(call: Call, response: ChatResponse) -> Json:
    thinking = call.body.get("thinking")
    calls = response.tool_calls
    blocks: list[Json] = []
    if response.reasoning and thinking and thinking["type"] != "disabled":  # other clients read content[0].text
        blocks.append({"type": "thinking", "thinking": response.reasoning, "signature": shared.new_id("")})
    if response.content or not calls:
        blocks.append({"type": "text", "text": response.content})
    blocks += [{"type": "tool_use", "id": one.id, "name": one.name, "input": one.arguments} for one in calls]
    reason = "tool_use" if calls else "stop_sequence" if response.stop_string else "end_turn"
    return {
        "id": shared.new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": blocks,
        "stop_reason": "max_tokens" if response.finish_reason == "length" else reason,
        "stop_sequence": response.stop_string if reason == "stop_sequence" else None,
        "usage": {"input_tokens": response.prompt_tokens, "output_tokens": response.completion_tokens},
    }


def _events(message: Json) -> Iterator[Json]:
    end = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    start: Json = message | dict.fromkeys(end) | {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": start}
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            emptied: Json = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": shared.write_arguments(block["input"])}]
        else:
            emptied = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in emptied]
        yield {"type": "content_block_start", "index": index, "content_block": block | emptied}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": end, "usage": message["usage"]}
    yield {"type": "message_stop"}
