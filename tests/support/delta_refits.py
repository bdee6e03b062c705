"""Engines that record their weights after each refit, or whose deltas are spoiled, and the keys that such runs need."""

import os
import re
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np

from nemo_rl.generation.embedded.engine import EmbeddedEngine
from nemo_rl.refit import delta

DELTA = "policy.generation.delta_refit"
APART = ["policy.generation.colocated.enabled=false"]
BFLOAT16 = [
    "policy.precision=bfloat16",
    "policy.generation.refit_bucket_mb=0.1",
    "policy.megatron_cfg.optimizer.lr=1e-5",
    "env.letters.reward=nemo_rl.environments.toy.coin_flip",
    *APART,
]


def deltas(folder=None):
    return [f"{DELTA}.enabled=true", *([f"{DELTA}.shared_dir={folder}"] if folder else [])]


def recorded(log_dir, output="", engine=0):
    """By version, the checksums of the parameters of an engine's workers."""
    logs = "".join(path.read_text() for path in Path(log_dir).glob(f"exp_001/workers/engine-{engine}*.log"))
    return {int(version): held for version, held in re.findall(r"version (\d+) holds (.+)", logs + output)}


class Recording:
    async def finish_refit(self, version):
        answer = await super().finish_refit(version)
        print(f"version {version} holds {[receipt.parameters for receipt in answer.receipts]}", flush=True)
        return answer


class Spoiling:
    """Spoils the files of the second delta, between their writer and their reader."""

    async def receive(self, round_):
        with patch("numpy.fromfile", self._read_spoiled) if self._version == 1 else nullcontext():
            await super().receive(round_)

    def _read_spoiled(self, path, dtype):
        self.spoil(path)
        return np.frombuffer(bytearray(path.read_bytes()), dtype)

    def spoil(self, path):
        path.write_bytes(path.read_bytes()[:-2])


class Records(Recording, EmbeddedEngine):
    pass


class GetsHalfAFile(Spoiling, EmbeddedEngine):
    pass


class GetsAFlippedBit(Spoiling, EmbeddedEngine):
    def spoil(self, path):
        content = bytearray(path.read_bytes())
        content[-2] ^= len(content) > 200  # the last changed word's lowest bit
        path.write_bytes(content)


class SkipsADelta(EmbeddedEngine):
    async def receive(self, round_):
        if self._version == 1:
            delta.apply = lambda words, changes: None
        await super().receive(round_)


class DiesOnce(Records):
    def _load(self, tensors):
        if self._version == 1:  # between two buckets; its replacement starts at a later version
            os._exit(1)
        super()._load(tensors)
