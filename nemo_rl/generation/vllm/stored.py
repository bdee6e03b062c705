"""A refit's tensors as vLLM's loaders expect them of a checkpoint."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nemo_rl.generation.vllm.shards import ShardProxy
from nemo_rl.models.locations import INT4, MXFP4
from nemo_rl.models.table import CONVOLUTION
from nemo_rl.refit.buckets import BucketEntry


def as_stored(name: str, tensor: Tensor, entry: BucketEntry | None, is_gpt_oss: bool) -> Iterator[tuple[str, Tensor]]:
    """`entry` is given if the tensor is a shard. gpt-oss's experts are taken one by one."""
    if entry:
        tensor = ShardProxy(name, tensor, entry.axis, entry.shard)
    # A module is complete only with its shape. vLLM counts elements, and has one shape for an expert's gate and up.
    if name.endswith(INT4) and not (".experts." in name and ".up_proj." in name):
        yield f"{name.removesuffix(INT4)}_shape", torch.tensor([tensor.shape[0], 8 * tensor.shape[1]])
    if name.endswith(CONVOLUTION):
        yield name, tensor[:, None]
    elif is_gpt_oss and name.endswith((MXFP4, "_scales")):
        yield name.replace(".weight_", "_"), tensor
    else:
        yield name, tensor.t() if is_gpt_oss and ".experts." in name else tensor


def is_stored_as_sent(name: str, is_gpt_oss: bool) -> bool:
    tensor = torch.empty(1, 1, device="meta")
    return all(own == name and values is tensor for own, values in as_stored(name, tensor, None, is_gpt_oss))
