"""An episode's results from the Responses API, to which its later requests may refer."""

from nemo_rl.agents.chat import RefusedRequest
from nemo_rl.agents.endpoint.fields import Json
from nemo_rl.data.chats import Message


class StoredResponses:
    def __init__(self) -> None:
        self._conversations: dict[str, list[Message]] = {}  # by the id of the response that each ends with
        self._items: dict[str, Json] = {}
        self._response_of_call: dict[str, str] = {}

    def add_output(self, response_id: str, items: list[Json]) -> None:
        for item in items:
            self._items[item["id"]] = item
            if "call_id" in item:
                self._response_of_call[item["call_id"]] = response_id

    def add_conversation(self, response_id: str, messages: list[Message]) -> None:
        self._conversations[response_id] = messages

    def conversation(self, response_id: str) -> list[Message]:
        if response_id not in self._conversations:
            raise RefusedRequest("previous_response_id", f"This episode has stored no response {response_id!r:.60}.")
        return self._conversations[response_id]

    def item(self, item_id: str) -> Json | None:
        return self._items.get(item_id)

    def were_called_together(self, call_id: str, other: str) -> bool:
        return call_id in self._response_of_call and self._response_of_call[call_id] == self._response_of_call.get(
            other
        )
