"""A reward model's ranks, and the queue that gathers their work into passes."""

import asyncio
from collections import deque
from collections.abc import Sequence
from itertools import islice

import numpy as np

from nemo_rl.data.packing import pack_sequences
from nemo_rl.distributed.pickling import pickled, stored_once
from nemo_rl.distributed.workers import RemoteWorker
from nemo_rl.policy.group import packing_of
from nemo_rl.policy.reward_worker import RewardWorker
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.pairs import scored_at_end
from nemo_rl.records.trajectory import Sample, Tokens

_Request = tuple[list[Sample], asyncio.Future[list[float]]]


class RewardRanks:
    """One pass runs at a time, so the ranks see them in the same order. What arrives meanwhile joins the next."""

    def __init__(self, workers: Sequence[RemoteWorker[RewardWorker]], spec: PolicySpec) -> None:
        self._workers, self._spec = workers, spec
        self._waiting = deque[_Request]()
        self._passes: asyncio.Task[None] | None = None
        # Which groups meet in a pass depends on timing, and changes the rounding. One group keeps one rank busy.
        self._merges_groups = len(workers) > 1 and not spec.config.megatron_cfg.deterministic_mode

    async def score(self, conversations: Sequence[Tokens]) -> list[float]:
        """The scores of one group's conversations."""
        if not conversations:
            return []
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((as_samples(conversations), answer))
        if not self._passes or self._passes.done():
            self._passes = asyncio.create_task(self._run_passes())
        return list(await answer)

    async def _run_passes(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft() for _ in range(len(self._waiting) if self._merges_groups else 1)]
            try:
                scores = iter(await self._pass([sample for samples, _ in taken for sample in samples]))
            except Exception as error:  # those who wait raise it
                for _, answer in (*taken, *self._waiting):
                    if not answer.done():
                        answer.set_exception(error)
                self._waiting.clear()
                return
            for samples, answer in taken:
                own = list(islice(scores, len(samples)))
                if not answer.done():  # its round may have been cancelled
                    answer.set_result(own)

    async def _pass(self, samples: list[Sample]) -> list[float]:
        layout = self._spec.layout
        packed = pack_sequences(samples, packing_of(self._spec.config, False, layout.token_multiple), layout.data)
        shards = [stored_once(pickled(shard)) for shard in packed]
        calls = (own.call(RewardWorker.score, shards[layout.data_rank(rank)]) for rank, own in enumerate(self._workers))
        scores = {index: score for of_rank in await asyncio.gather(*calls) for index, score in of_rank.items()}
        return [scores[index] for index in range(len(samples))]


def as_samples(conversations: Sequence[Tokens]) -> list[Sample]:
    """The tokens that all of the conversations start with become one prompt, which is computed once."""
    shortest = min(map(len, conversations))
    starts = np.stack([tokens[:shortest] for tokens in conversations])
    shared = int(np.argmax(np.append((starts != starts[0]).any(0), True)))
    prompt = conversations[0][:shared]
    parts = [(prompt, tokens[shared:]) if shared else (tokens[:1], tokens[1:]) for tokens in conversations]
    return [scored_at_end(Sample(start, rest, np.zeros(len(rest), bool))) for start, rest in parts]
