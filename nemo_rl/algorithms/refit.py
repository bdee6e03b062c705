"""A refit, and its proof: the checksums of the transfer, then one fixed sequence through engine and trainer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np

from nemo_rl.algorithms.adapter_probes import AdapterProbes
from nemo_rl.algorithms.guard import Guard
from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.data.examples import Example
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.lora import Lora
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample, Tokens
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.tracking.sinks import Metrics
from nemo_rl.tracking.timer import Timer

_PROBE_TOKENS, _ADAPTER_PROBE_TOKENS = 48, 64


@dataclass(frozen=True)
class Refit:
    transfer: WeightTransfer
    sharing: DeviceSharing
    guard: Guard
    probe: Tokens
    timer: Timer
    lora: Lora | None

    async def start(self, version: int) -> None:
        noise = (await self(version))["refit_probe_error"]
        if self.lora:
            probes = AdapterProbes(
                self.lora, self.sharing, self.probe[:_ADAPTER_PROBE_TOKENS], self.guard.adapter_limit
            )
            await probes.run(partial(self._hand_over, version), noise)
            await self(version)

    async def __call__(self, version: int) -> Metrics:
        with self.timer("prepare_for_generation/total"):
            # The trainer goes first, while a colocated engine is still asleep.
            (expected,) = await self.sharing.policy.forward(
                [Sample.scoring(self.probe[:1], self.probe[1:])], Sampling()
            )
            size = await self._hand_over(version)
            answers = await self.sharing.engines.probe(self.probe)
        errors = [self.guard.check_probe(version, *answer, expected) for answer in answers.items()]
        return {"refit_probe_error": max(errors), "refit_bytes": size} | await self.sharing.engines.draft_metrics()

    async def _hand_over(self, version: int) -> int:
        await self.sharing.share_for_refit()
        with self.timer("prepare_for_generation/transfer_and_update_weights"):
            size = await self.transfer.send(version)
        await self.sharing.give_to_engines()
        return size


class NoRefit:
    """In a run without engines."""

    async def start(self, version: int) -> None:
        pass

    async def __call__(self, version: int) -> Metrics:
        return {}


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
