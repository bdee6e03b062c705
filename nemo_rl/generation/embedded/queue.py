"""Batching the embedded engine's requests. One batch is decoded at a time."""

import asyncio
from collections.abc import Iterator

import numpy as np

from nemo_rl.generation.embedded.decoding import Decoder, SequenceState
from nemo_rl.planning.engine_memory import PREFILL_TOKENS
from nemo_rl.records.sampling import Completion, Request


class RequestQueue:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._waiting: list[SequenceState] = []
        self._serving: asyncio.Task[None] | None = None

    async def complete(self, request: Request) -> Completion:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append(SequenceState(request, np.random.default_rng(request.seed), future))
        self._serving = self._serving or asyncio.create_task(self._serve())
        return await future

    async def _serve(self) -> None:
        while self._waiting:
            sequences, self._waiting = self._waiting, []
            try:
                await self._decode(sequences)
            except Exception as error:  # it reaches the driver as these requests' result
                for future in (s.future for s in sequences if not s.future.done()):
                    future.set_exception(error)
        self._serving = None

    async def _decode(self, sequences: list[SequenceState]) -> None:
        for batch in self._batches([sequence for sequence in sequences if not sequence.future.cancelled()]):
            await self._decode(await self._decoder.decode(batch))  # again, for those that a refit interrupted

    def _batches(self, sequences: list[SequenceState]) -> Iterator[list[SequenceState]]:
        batch: list[SequenceState] = []
        prompts = 0
        for sequence in sorted(sequences, key=lambda s: len(s.context)):
            is_new = not batch or batch[-1].context is not sequence.context
            too_wide = is_new and (prompts + 1) * len(sequence.context) > PREFILL_TOKENS
            is_full = len(batch) == self._decoder.spec.batch_size
            if batch and (too_wide or is_full or batch[0].request.sampling != sequence.request.sampling):
                yield batch
                batch, prompts, is_new = [], 0, True
            batch.append(sequence)
            prompts += is_new
        if batch:
            yield batch
