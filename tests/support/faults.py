"""`nemo-rl train` with an engine that is broken on purpose: `python faults.py CLASS ARGUMENTS...`."""

import asyncio
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    from nemo_rl.cli.main import main
    from nemo_rl.config.schema.cluster import ClusterConfig
    from nemo_rl.distributed.network import restrict_connections

    restrict_connections(ClusterConfig())
    from nemo_rl.generation import group

    group.ENGINES = dict.fromkeys(group.ENGINES, sys.argv[1])
    main(["train", *sys.argv[2:]])

from dataclasses import replace

from nemo_rl.generation.embedded.engine import EmbeddedEngine

SQUARE = "model.layers.1.self_attn.o_proj.weight"


def transposed(tensors):
    return [(name, tensor.T if name == SQUARE else tensor) for name, tensor in tensors]


class InTransit(EmbeddedEngine):
    async def connect(self, connections):
        await super().connect(connections)
        fetch = self._receiver._fetch
        self._receiver._fetch = lambda bucket: self.damage(fetch(bucket)) if self._version >= 0 else fetch(bucket)


class SkipsATensor(InTransit):
    def damage(self, tensors):
        return [(name, tensor) for name, tensor in tensors if name != SQUARE]


class TransposesInTransit(InTransit):
    def damage(self, tensors):
        return transposed(tensors)


class TransposesInTheLoader(EmbeddedEngine):
    def _load(self, tensors):
        super()._load(transposed(tensors))


class KeepsOldWeights(EmbeddedEngine):
    def _load(self, tensors):
        if self._version < 0:
            super()._load(tensors)


class SamplesTooHot(EmbeddedEngine):
    async def generate(self, requests):
        return await super().generate([replace(r, sampling=replace(r.sampling, temperature=3)) for r in requests])


class Raises(EmbeddedEngine):
    async def generate(self, requests):
        raise MemoryError("out of cache blocks")


class Hangs(EmbeddedEngine):
    async def generate(self, requests):
        await asyncio.sleep(999)
