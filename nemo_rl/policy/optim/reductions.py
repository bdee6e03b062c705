"""Gradient reductions that send fewer bytes: bfloat16 with a float32 sum, or SignSGD's majority vote."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.planning.memory import REDUCED_AT_ONCE
from nemo_rl.policy.layers.mesh import Axis, Mesh
from nemo_rl.policy.optim.clipping import global_norm
from nemo_rl.policy.optim.rounding import NOISE_RANGE, round_stochastically, seed_of
from nemo_rl.policy.shards import Shard

Bucket = tuple[Tensor, Axis]  # flat gradients, and their replicas
_Coding = Callable[[Tensor], Tensor]


def sum_in_bfloat16(buckets: Sequence[Bucket], is_sharded: bool, update: int) -> None:
    """Each rounding is stochastic, with noise that depends only on the rank and the update's number."""
    for index, (gradients, replicas) in enumerate(buckets):
        generator = torch.Generator(gradients.device).manual_seed(seed_of(dist.get_rank(), update, index))
        rounded = partial(_rounded, generator=generator)
        _combine(gradients, replicas, is_sharded, rounded, rounded if gradients.dtype == torch.bfloat16 else None)


def vote(buckets: Sequence[Bucket], is_sharded: bool) -> None:
    """Leaves the sign that most replicas have, or 0 for a tie. A gradient of 0 abstains."""
    for gradients, replicas in buckets:
        _combine(gradients, replicas, is_sharded, lambda values: values.sign().to(torch.int8), torch.sign)


def norm_of_voters(shards: Sequence[Shard], mesh: Mesh) -> float:
    """The norm of all replicas' gradients side by side. Their sum is never formed, and a sign would hide a NaN."""
    parameters = dict.fromkeys(s.parameter for s in shards if s.parameter.requires_grad and not s.is_duplicate(mesh))
    rows = (torch.linalg.vector_norm(vars(p)["main_grad"], dim=-1, dtype=torch.float32) for p in parameters)
    return global_norm(rows, shards[0].parameter.device)


def _rounded(values: Tensor, generator: torch.Generator) -> Tensor:
    if values.dtype == torch.bfloat16:
        return values
    noise = torch.randint(NOISE_RANGE, values.shape, generator=generator, dtype=torch.int32, device=values.device)
    return round_stochastically(values, noise)


def _combine(gradients: Tensor, replicas: Axis, is_sharded: bool, encode: _Coding, finish: _Coding | None) -> None:
    """Replica `i` gets everyone's `i`th slice and adds them up. Unless the optimizer is sharded, all get the sums."""
    if replicas.size == 1:
        return

    def local_sum(slices: Tensor) -> Tensor:  # [replicas, width] -> [width]
        sent = encode(slices).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=replicas.group)
        total = received.sum(0, dtype=torch.float32)
        return (finish(total) if finish else total).to(slices.dtype)

    if is_sharded:
        for slices in gradients.view(replicas.size, -1).split(REDUCED_AT_ONCE // replicas.size, dim=1):
            slices[replicas.rank] = local_sum(slices)
        return
    for chunk in gradients.split(REDUCED_AT_ONCE):
        padded = F.pad(chunk, (0, -len(chunk) % replicas.size))
        dist.all_gather_into_tensor(padded, local_sum(padded.view(replicas.size, -1)), group=replicas.group)
        chunk.copy_(padded[: len(chunk)])
