"""Switching linear layers to FP8: for training, or for one pass that rounds as an FP8 engine does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.checkpointing.fp8 import dequantise, quantise
from nemo_rl.config.problems import refuse
from nemo_rl.kernels.fp8 import fp8_product, is_fused, rounded
from nemo_rl.models.fp8 import BLOCK
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.shards import Shard, shards_of

_MEGATRON = "policy.megatron_cfg"
_HOPPER = 9  # its compute capability
_ABSORBED = ".kv_b_proj"  # vLLM folds its dequantised values into the queries and the outputs


def use_fp8(model: nn.Module, shards: Sequence[Shard], modules: frozenset[str]) -> None:
    for linear, module in _linears(model, shards, modules).items():
        if is_fused(linear.weight) and torch.cuda.get_device_capability()[0] != _HOPPER:
            cause = f"The FP8 kernels need a Hopper GPU (H100, H200), and this is a {torch.cuda.get_device_name()}."
            raise refuse(f"{_MEGATRON}.fp8_cfg", cause, f"Turn it off, or add fp8 to {_MEGATRON}.reference_kernels.")
        if module.endswith(_ABSORBED):
            linear.rounding = _straight_through
        elif kept := sum(own.shape[0] for own in shards_of(linear.weight) if own.weight.module not in modules):
            linear.product = partial(_but_last_rows, kept)
        else:
            linear.product = fp8_product


@contextmanager
def rounding_as_engine(
    model: nn.Module, shards: Sequence[Shard], modules: frozenset[str], powers_of_two: bool, activations: bool
) -> Iterator[None]:
    """For passes without gradients. An engine that rounds its `activations` is vLLM, and has powers of two."""

    def as_loaded(weight: Tensor) -> Tensor:
        assert isinstance(weight, nn.Parameter)
        out = weight.detach().clone()
        for shard in (own for own in shards_of(weight) if own.weight.module in modules):
            shard.within(out).copy_(dequantise(*quantise(shard.within(weight), powers_of_two)))
        return out

    before = {linear: (linear.product, linear.rounding) for linear in _unquantised(model)}
    for linear in before:  # whatever FP8 training has set
        linear.product = linear.rounding = None
    if activations:
        use_fp8(model, shards, modules)
    else:
        for linear in _linears(model, shards, modules):
            linear.rounding = as_loaded
    try:
        yield
    finally:
        for linear, hooks in before.items():
            linear.product, linear.rounding = hooks


def _linears(model: nn.Module, shards: Sequence[Shard], modules: frozenset[str]) -> dict[Linear, str]:
    """The layers that hold those modules unquantised, each with the name of one."""
    names = {s.parameter: s.weight.module for s in shards if s.weight.module in modules}
    return {linear: names[linear.weight] for linear in _unquantised(model) if linear.weight in names}


def _unquantised(model: nn.Module) -> Iterator[Linear]:
    return (module for module in model.modules() if isinstance(module, Linear) and not module.quantised)


def _but_last_rows(kept: int, x: Tensor, weight: Tensor, *of_experts: Tensor | None) -> Tensor:
    """Gated DeltaNet fuses two matrices that are never in FP8 after two that are."""
    return torch.cat([fp8_product(x, weight[:-kept]), F.linear(x, weight[-kept:])], 1)


def _straight_through(weight: Tensor) -> Tensor:
    """The rounded weight, with the gradient of the weight itself."""
    return rounded(weight.detach(), BLOCK, BLOCK) + (weight - weight.detach())
