"""Sharing something that only one can use at a time."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Turns:
    """asyncio's locks serve in order of arrival. So turns go round the keys, and a key's turns go round its clients."""

    def __init__(self) -> None:
        self._lock, self._of_owner, self._takers = asyncio.Lock(), defaultdict[str, asyncio.Lock](asyncio.Lock), 0

    @property
    def is_contested(self) -> bool:
        return self._takers > 1

    @asynccontextmanager
    async def take(self, owner: str) -> AsyncIterator[None]:
        self._takers += 1
        try:
            async with self._of_owner[owner], self._lock:
                yield
        finally:
            self._takers -= 1
