"""Each step's rows. The next step's are read and tokenised while the policy trains."""

import asyncio
from dataclasses import dataclass

from nemo_rl.data.offline_stream import Encoded, RowStream
from nemo_rl.tracking.timer import Timer


@dataclass(frozen=True)
class RowBatch:
    rows: list[Encoded]
    dropped: int
    rows_drawn: int  # by this step and those before it, which is where a resumed run goes on


class RowBatches:
    def __init__(self, stream: RowStream, size: int, timer: Timer) -> None:
        self._stream, self._size, self._timer = stream, size, timer
        self._ahead: asyncio.Task[RowBatch] | None = None

    @property
    def exhausted(self) -> bool:
        return not (self._ahead or self._stream.remaining)

    async def next(self) -> RowBatch:
        with self._timer("data_processing"):
            batch = await (self._ahead or asyncio.to_thread(self._take))
        self._ahead = asyncio.create_task(asyncio.to_thread(self._take)) if self._stream.remaining else None
        return batch

    def _take(self) -> RowBatch:
        dropped, rows = self._stream.dropped, self._stream.take(self._size)
        return RowBatch(rows, self._stream.dropped - dropped, self._stream.position)
