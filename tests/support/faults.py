"""`nemo-rl train` with an engine that is broken on purpose: `python faults.py CLASS ARGUMENTS...`."""

import asyncio
import os
import re
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    from nemo_rl.cli.main import main
    from nemo_rl.config.schema.cluster import ClusterConfig
    from nemo_rl.distributed.network import restrict_connections

    restrict_connections(ClusterConfig())
    from nemo_rl.generation import replica

    replica.ENGINES = dict.fromkeys(replica.ENGINES, sys.argv[1])
    main(["train", *sys.argv[2:]])

from dataclasses import replace

import torch

from nemo_rl.generation.embedded.engine import EmbeddedEngine

SQUARE = "model.layers.1.self_attn.o_proj.weight"


def transposed(tensors):
    return [(name, tensor.T if name == SQUARE else tensor) for name, tensor in tensors]


def with_first_values(tensors, first):
    """Layer 1's are those that came first, which `first` keeps."""
    for name, tensor in tensors:
        if ".layers.1." in name and name not in first:
            first[name] = tensor.to("cpu", copy=True)
    return [(name, first[name].to(tensor.device) if name in first else tensor) for name, tensor in tensors]


class InTransit(EmbeddedEngine):
    async def connect(self, connections):
        await super().connect(connections)
        arrivals = self._receiver._arrivals
        self._receiver._arrivals = lambda due: map(self.damage, arrivals(due)) if self._version >= 0 else arrivals(due)


class SkipsATensor(InTransit):
    def damage(self, views):
        bucket = views.bucket
        entries = [entry for entry in bucket.entries if entry.name != SQUARE]
        return type(views)(replace(bucket, slot=slice(None), entries=entries), views.slot)


class TransposesInTransit(InTransit):
    def damage(self, views):
        if (square := dict(views.tensors).get(SQUARE)) is not None:
            square.copy_(square.T.clone())
        return views


class TransposesInTheLoader(EmbeddedEngine):
    def _load(self, tensors):
        super()._load(transposed(tensors))


class TransposesVersion2(EmbeddedEngine):
    """Only the probe can tell. It answers late, so the next step is well under way by then."""

    def _load(self, tensors):
        super()._load(transposed(tensors) if self._version == 1 and self._name == "engine 0" else tensors)

    async def probe(self, tokens):
        await asyncio.sleep(0.3 * (self._version == 2))
        return await super().probe(tokens)


class DiesBeforeItAnswers(TransposesVersion2):
    async def probe(self, tokens):
        answer = await super().probe(tokens)
        if self._version == 2 and self._name == "engine 0" and self._has_been_there:
            os._exit(1)
        self._has_been_there = True
        return answer

    _has_been_there = False  # its replacement starts at version 2 or later


class KeepsOldWeights(EmbeddedEngine):
    def _load(self, tensors):
        if self._version < 0:
            super()._load(tensors)


class SkipsALayer(EmbeddedEngine):
    def _load(self, tensors):
        super()._load([(name, t) for name, t in tensors if self._version < 0 or ".layers.1.mlp." not in name])


class KeepsALayer(EmbeddedEngine):
    def _load(self, tensors):
        super()._load(with_first_values(tensors, vars(self).setdefault("_first", {})))


class SamplesTooHot(EmbeddedEngine):
    async def generate(self, request):
        return await super().generate(replace(request, sampling=replace(request.sampling, temperature=3)))


class WarmsUp(SamplesTooHot):
    async def generate(self, request):
        return await (SamplesTooHot if self._version >= 3 else EmbeddedEngine).generate(self, request)


class DiesInARefit(EmbeddedEngine):
    async def receive(self, round_):
        if self._version == 1 and self._name == "engine 0":  # its replacement starts at a later version
            os._exit(1)
        await super().receive(round_)


class Raises(EmbeddedEngine):
    async def generate(self, request):
        raise MemoryError("out of cache blocks")


class Hangs(EmbeddedEngine):
    async def generate(self, request):
        await asyncio.sleep(999)


class NeverStarts(EmbeddedEngine):
    def __init__(self, spec, rank):
        raise AssertionError("this run should need no engine")


class MisreportsAToken(EmbeddedEngine):
    async def generate(self, request):
        own = await super().generate(request)
        return replace(own, logprobs=own.logprobs + (own.tokens == 4))


class SelectsOtherKeys(EmbeddedEngine):
    def _load(self, tensors):
        super()._load([(name, -tensor if ".indexer.wq_b" in name else tensor) for name, tensor in tensors])


class IgnoresATarget(EmbeddedEngine):
    def _load(self, tensors):
        super()._load([(name, t * 0 if re.search(r"\.experts.*up_proj.lora_B", name) else t) for name, t in tensors])


class IgnoresTheScale(EmbeddedEngine):
    def __init__(self, spec, rank):
        super().__init__(spec, rank)
        self._adapter._lora = replace(spec.loading.lora, alpha=spec.loading.lora.rank)


class IgnoresATargetAsItSamples(EmbeddedEngine):
    def __init__(self, spec, rank):
        super().__init__(spec, rank)
        adapted = self._adapter._adapted
        self._adapter._adapted = lambda name, x, output, *ends: (
            output if name.endswith("o_proj") and x.shape[1] == 1 else adapted(name, x, output, *ends)
        )


class KeepsItsOldAdapter(EmbeddedEngine):
    """Only once training has begun, so that it passes the probes."""

    async def finish_refit(self, version):
        if version:
            self._adapter.replace = lambda tensors: None
        return await super().finish_refit(version)


class SpoilsItsBaseInSleep(EmbeddedEngine):
    async def sleep(self):
        self._model.lm_head.weight[0, 0] += 1e-6


class NeedsDeterminism(EmbeddedEngine):
    async def generate(self, request):
        assert torch.are_deterministic_algorithms_enabled()
        return await super().generate(request)
