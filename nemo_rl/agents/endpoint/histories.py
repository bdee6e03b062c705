"""An agent sends its whole history with every call. Only what is new in it is checked and translated."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nemo_rl.data.chats import Message

KEPT = 32  # an episode has one history for each of its agents that run at once


@dataclass(eq=False)
class _History:
    api: str
    items: list[Any]
    messages: list[Message]


class Histories:
    """One episode's. A message that is sent again is the same object, so it is stored once and compares quickly."""

    def __init__(self) -> None:
        self._recent = deque[_History](maxlen=KEPT)

    def messages(self, api: str, items: list[Any], translate_from: Callable[[int], list[Message]]) -> list[Message]:
        continued = (old for old in self._recent if old.api == api and items[: len(old.items)] == old.items)
        known = next(continued, None) or _History(api, [], [])
        messages = known.messages + translate_from(len(known.items))
        if messages and messages[-1]["role"] != "assistant":  # later items could add to an assistant's turn
            if known.items:
                self._recent.remove(known)
            self._recent.appendleft(_History(api, known.items + items[len(known.items) :], messages))
        return messages
