"""A lock that is shared fairly among API keys, however many clients each key has."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class FairLock:
    """asyncio's locks are FIFO, and one client of a key queues at a time: round robin over keys, then their clients."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._by_owner: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._users = 0  # the holder, and those who wait

    @property
    def is_contended(self) -> bool:
        return self._users > 1

    @asynccontextmanager
    async def acquire(self, owner: str) -> AsyncIterator[None]:
        self._users += 1
        try:
            async with self._by_owner[owner], self._lock:
                yield
        finally:
            self._users -= 1
