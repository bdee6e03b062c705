"""The limits on an episode's calls and time."""

import asyncio
from collections.abc import Callable

from nemo_rl.agents.chat import ChatRequest, ChatResponse, Session


class TooManyCalls(Exception):
    pass


class LimitedSession:
    """The clock stands still while a call is in flight, so a queue at the engines or a refit fails no episode."""

    def __init__(self, session: Session, max_calls: int, seconds: float) -> None:
        self._session, self._max_calls = session, max_calls
        self._left = seconds  # when the clock last stopped
        self._timer: asyncio.TimerHandle | None = None
        self._in_flight = 0
        self._on_timeout: Callable[[], None] | None = None
        self.calls = 0

    def start_clock(self, on_timeout: Callable[[], None]) -> None:
        self._on_timeout = on_timeout
        self._resume()

    def stop_clock(self) -> None:
        self._on_timeout = None
        self._pause()

    async def complete(self, request: ChatRequest) -> ChatResponse:
        if self.calls == self._max_calls:
            raise TooManyCalls
        self.calls += 1
        self._in_flight += 1
        self._pause()
        try:
            return await self._session.complete(request)
        finally:
            self._in_flight -= 1
            self._resume()

    def count_tokens(self, request: ChatRequest) -> int:
        return self._session.count_tokens(request)

    def _pause(self) -> None:
        if self._timer:
            self._left = self._timer.when() - asyncio.get_running_loop().time()
            self._timer.cancel()
            self._timer = None

    def _resume(self) -> None:
        if self._on_timeout and not self._in_flight:
            self._timer = asyncio.get_running_loop().call_later(self._left, self._on_timeout)
