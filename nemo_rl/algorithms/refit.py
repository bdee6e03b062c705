"""A refit, and its proof: the checksums of the transfer, then one fixed sequence through engine and trainer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from nemo_rl.algorithms.guard import Guard
from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.data.examples import Example
from nemo_rl.models.architecture import Architecture
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample, Tokens
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.tracking.sinks import Metrics
from nemo_rl.tracking.timer import Timer

_PROBE_TOKENS = 48


@dataclass(frozen=True)
class Refit:
    transfer: WeightTransfer
    sharing: DeviceSharing
    guard: Guard
    probe: Tokens
    timer: Timer

    async def __call__(self, version: int) -> Metrics:
        with self.timer("prepare_for_generation/total"):
            # The trainer goes first, while a colocated engine is still asleep.
            sample = Sample(self.probe[:1], self.probe[1:], np.ones(len(self.probe) - 1, bool))
            (expected,) = await self.sharing.policy.forward([sample], Sampling())
            await self.sharing.share_for_refit()
            with self.timer("prepare_for_generation/transfer_and_update_weights"):
                await self.transfer.send(version)
            await self.sharing.give_to_engines()
            answers = await self.sharing.engines.probe(self.probe)
        return {
            "refit_probe_error": max(self.guard.check_probe(version, *answer, expected) for answer in answers.items())
        }


def probe_sequence(
    examples: Iterable[Example],
    encode: Callable[[Example], Tokens],
    model: Architecture,
    context: int,
    cache_block: int,
) -> Tokens:
    """Real prompts, end to end: on random tokens, precision alone would part engine and trainer.

    Where the context allows, it reaches into sparse attention, and fills a block of the prefix cache.
    """
    length = min(context - 1, _PROBE_TOKENS + max(cache_block, model.indexer.top_k if model.indexer else 0))
    tokens, source = np.zeros(0, np.int32), cycle(examples)
    while len(tokens) < length:
        tokens = np.concatenate([tokens, encode(next(source))])
    return tokens[:length]
