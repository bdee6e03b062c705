"""Which shard of each tensor a vLLM worker keeps, as its live layers say, and how its loaders get only that."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import PPMissingLayer

from nemo_rl.errors import RunError
from nemo_rl.refit.plan import ShardIndex

# Subclasses may load differently, so only these exact classes count.
_UNFUSED = dict.fromkeys(("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj"), ColumnParallelLinear)
_UNFUSED |= dict.fromkeys(("o_proj", "down_proj"), RowParallelLinear)


def local_experts(model: nn.Module) -> frozenset[int] | None:
    """This worker's experts under expert parallelism. A layer's map has -1 for the experts of other ranks."""
    maps = [m for module in model.modules() if (m := getattr(module, "expert_map", None)) is not None]
    return frozenset(expert for m in maps for expert in (m >= 0).nonzero()[:, 0].tolist()) if maps else None


def absent_layers(model: nn.Module) -> frozenset[int]:
    missing = (name for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, PPMissingLayer))
    return frozenset(int(number) for name in missing if (number := name.removeprefix("model.layers.")).isdigit())


def local_shards(model: nn.Module) -> dict[str, ShardIndex]:
    """This worker's tensor-parallel shards, by Hugging Face module name. A tensor that is not named arrives whole."""
    found = (entry for name, module in model.named_modules(remove_duplicate=False) for entry in _shards(name, module))
    return {name: shard for name, shard in found if shard.count > 1}


def _shards(name: str, module: Any) -> Iterator[tuple[str, ShardIndex]]:
    parent, _, last = name.rpartition(".")
    if isinstance(module, RoutedExperts) and not module.moe_config.tp_shard_with_padding:
        experts = name.removesuffix(".routed_experts")
        shard = ShardIndex(module.moe_config.tp_rank, module.moe_config.tp_size)
        yield from ((f"{experts}.{kind}_proj", shard) for kind in ("gate", "up", "down"))
    elif type(module) is QKVParallelLinear and last == "qkv_proj":
        copies = module.num_kv_head_replicas  # above 1 where there are fewer key-value heads than ranks
        shard = ShardIndex(module.tp_rank // copies, module.tp_size // copies)
        yield f"{parent}.q_proj", ShardIndex(module.tp_rank, module.tp_size)
        yield from ((f"{parent}.{kind}_proj", shard) for kind in "kv")
    elif type(module) is MergedColumnParallelLinear and last == "gate_up_proj":
        yield from ((f"{parent}.{kind}_proj", ShardIndex(module.tp_rank, module.tp_size)) for kind in ("gate", "up"))
    elif type(module) is _UNFUSED.get(last):
        yield name, ShardIndex(module.tp_rank, module.tp_size)
    elif isinstance(module, VocabParallelEmbedding) and module.num_embeddings_padded == module.org_vocab_size:
        index = module.shard_indices.org_vocab_start_index // module.num_embeddings_per_partition
        yield name, ShardIndex(index, module.tp_size)


class ShardProxy(Tensor):
    """A shard that poses as the whole tensor. A loader can narrow it to the shard, and do nothing else."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, name: str, values: Tensor, axis: int, shard: ShardIndex) -> "ShardProxy":
        shape = [size * shard.count if index == axis else size for index, size in enumerate(values.shape)]
        return cast(ShardProxy, Tensor._make_wrapper_subclass(cls, shape, dtype=values.dtype, device=values.device))

    def __init__(self, name: str, values: Tensor, axis: int, shard: ShardIndex) -> None:
        self._label, self._kept, self._axis, self._shard = name, values, axis, shard

    def narrow(self, dim: int, start: int, length: int) -> Tensor:  # type: ignore[override]
        size = self._kept.shape[self._axis]
        if (dim, start, length) != (self._axis, self._shard.index * size, size):
            raise self._error(f"takes {length} from {start} along axis {dim}")
        return self._kept

    def unsqueeze(self, dim: int) -> Tensor:
        """Some loaders make a stack of one expert, and take it apart again."""
        if dim != 0:
            raise self._error(f"adds axis {dim}")
        return ShardProxy(self._label, self._kept[None], self._axis + 1, self._shard)

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        if dim != 0 or self._axis == 0:
            raise self._error(f"takes axis {dim} apart")
        return tuple(ShardProxy(self._label, values, self._axis - 1, self._shard) for values in self._kept)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        raise next(leaf for leaf in leaves if isinstance(leaf, cls))._error(f"calls {func}")

    def _error(self, action: str) -> RunError:
        shard = f"shard {self._shard.index} of {self._shard.count} along axis {self._axis}"
        return RunError(f"This worker was sent only {shard} of {self._label}, and vLLM's loader {action}.")
