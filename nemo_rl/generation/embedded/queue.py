"""Requests become the embedded engine's batches. One batch is decoded at a time."""

import asyncio
from collections.abc import Iterator

import numpy as np

from nemo_rl.generation.embedded.decoding import Decoder, Row
from nemo_rl.planning.engine_memory import PREFILL_TOKENS
from nemo_rl.records.sampling import Completion, Request


class Queue:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._waiting = decoder, list[Row]()
        self._serving: asyncio.Task[None] | None = None

    async def complete(self, request: Request) -> Completion:
        row = Row(request, np.random.default_rng(request.seed), asyncio.get_running_loop().create_future())
        self._waiting.append(row)
        self._serving = self._serving or asyncio.create_task(self._serve())
        return await row.answer

    async def _serve(self) -> None:
        while self._waiting:
            rows, self._waiting = self._waiting, []
            try:
                await self._decode(rows)
            except Exception as error:  # it reaches the driver as these requests' answer
                for row in (row for row in rows if not row.answer.done()):
                    row.answer.set_exception(error)
        self._serving = None

    async def _decode(self, rows: list[Row]) -> None:
        for batch in self._batches(rows):
            if interrupted := await self._decoder.decode(batch):
                await self._decode(interrupted)

    def _batches(self, rows: list[Row]) -> Iterator[list[Row]]:
        batch: list[Row] = []
        prompts = 0
        for row in sorted(rows, key=lambda row: len(row.context)):
            is_new = not batch or batch[-1].context is not row.context
            too_wide = is_new and (prompts + 1) * len(row.context) > PREFILL_TOKENS
            is_full = len(batch) == self._decoder.spec.batch_size
            if batch and (too_wide or is_full or batch[0].request.sampling != row.request.sampling):
                yield batch
                batch, prompts, is_new = [], 0, True
            batch.append(row)
            prompts += is_new
        if batch:
            yield batch
