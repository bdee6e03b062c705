"""The policy's first weights. A rank reads, or draws, one tensor at a time and keeps only its part."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.checkpointing.tensors import read_tensor
from nemo_rl.models.table import Weight
from nemo_rl.policy.shards import Shard


def load_weights(shards: Sequence[Shard], files: Mapping[str, Path]) -> None:
    for shard in shards:
        shard.data.copy_(read_tensor(files[shard.weight.name], shard.weight.name, shard.region))


def draw_weights(shards: Sequence[Shard], seed: int, std: float) -> None:
    for shard in shards:
        shard.data.copy_(random_tensor(shard.weight, seed, std, shard.parameter.device)[shard.region])


def random_tensor(weight: Weight, seed: int, std: float, device: torch.device) -> Tensor:
    """A function of the seed and the name, so that it is the same at every layout."""
    if weight.init != "normal":
        return torch.full(weight.shape, float(weight.init == "ones"), device=device)
    digest = hashlib.sha256(f"{seed}/{weight.name}".encode()).digest()
    generator = torch.Generator(device).manual_seed(int.from_bytes(digest[:7]))
    return torch.empty(weight.shape, device=device).normal_(0, std, generator=generator)
