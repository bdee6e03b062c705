"""The items of the Responses API as messages. An assistant's turn is several items, and one message."""

from typing import Any

from nemo_rl.agents.chat import RefusedRequest, tool_call
from nemo_rl.agents.endpoint import translation as shared
from nemo_rl.agents.endpoint.fields import TEXT, Fields, Json, each, one_of
from nemo_rl.agents.endpoint.stored import StoredResponses
from nemo_rl.data.chats import Message

_ITEMS = {
    "message": Fields({"role": str, "content": TEXT}, no_effect="type id status phase"),
    "reasoning": Fields({}, {"id": str, "summary": list, "content": list}, "type status encrypted_content"),
    "function_call": Fields({"call_id": str, "name": str, "arguments": str}, {}, "type id status parsed_arguments"),
    "function_call_output": Fields({"call_id": str, "output": TEXT}, no_effect="type id status name"),
    "item_reference": Fields({"id": str}, no_effect="type"),
}
_ROLES = {"user": "user", "system": "system", "developer": "system"}


def read_input(body: Json, stored: StoredResponses, start: int) -> list[Message]:
    reader = _Reader(stored)
    each(body, "input", reader.add, start)
    return reader.messages


class _Reader:
    def __init__(self, stored: StoredResponses) -> None:
        self.messages: list[Message] = []
        self._stored = stored
        self._turn: Message = {}  # the assistant's last message

    def add(self, item: Any) -> None:
        is_bare_id = type(item) is dict and "id" in item and "role" not in item
        kind = one_of(_ITEMS, item, default="item_reference" if is_bare_id else "message")
        if kind == "message":
            self._add_message(item)
        elif kind == "function_call":
            self._add_call(tool_call(item["call_id"], item["name"], shared.read_arguments(item)))
        elif kind == "function_call_output":
            self.messages.append(shared.tool_result(item["call_id"], shared.text_of(item, "output")))
        elif kind == "reasoning":
            self._add_reasoning(item)
        elif referred := self._stored.item(item["id"]):
            self.add(referred)
        else:
            raise RefusedRequest("id", f"This episode has had no item {item['id']!r:.60}.")

    def _add_message(self, item: Json) -> None:
        if item["role"] == "assistant":
            if not self._is_in_turn() or self._turn["content"]:
                self._start_turn()
            self._turn["content"] = shared.text_of(item, "content", "")
        elif item["role"] in _ROLES:
            self.messages.append({"role": _ROLES[item["role"]], "content": shared.text_of(item, "content")})
        else:
            raise RefusedRequest("role", f"It must be assistant, {', '.join(_ROLES)}.")

    def _add_reasoning(self, item: Json) -> None:
        given = shared.text_of(item, "content", "") or shared.text_of(item, "summary")
        text = given or shared.text_of(self._stored.item(item.get("id", "")) or {}, "content", "")
        if text:
            self._start_turn()
            self._turn["reasoning_content"] = text

    def _add_call(self, call: Json) -> None:
        """Some agents put each call's output straight after it, although the calls came in one response."""
        calls = self._turn.get("tool_calls")
        if not self._is_in_turn() and not (calls and self._stored.were_called_together(call["id"], calls[0]["id"])):
            self._start_turn()
        self._turn.setdefault("tool_calls", []).append(call)

    def _is_in_turn(self) -> bool:
        return bool(self.messages) and self.messages[-1] is self._turn

    def _start_turn(self) -> None:
        self._turn = {"role": "assistant", "content": ""}
        self.messages.append(self._turn)
