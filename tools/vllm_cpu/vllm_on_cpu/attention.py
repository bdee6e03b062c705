"""Latent attention over tokens that are already cached, which a prefix cache and a draft's verification need."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl


def install() -> None:
    CPUMLAImpl.forward_mha = _prefill


def _prefill(
    impl: Any, q: Tensor, latents: Tensor, k_pe: Tensor, cache: Tensor, metadata: Any, k_scale: Any, output: Tensor,
    output_scale: None = None,
) -> None:  # fmt: skip
    """The new tokens are in the cache too by now."""
    prefill = metadata.prefill
    starts, context = prefill.query_start_loc.tolist(), prefill.chunked_context
    for index, blocks in enumerate(prefill.block_table[: len(starts) - 1]):
        rows = slice(starts[index], starts[index + 1])
        before = context.context_lens_list[index] if context else 0
        cached = cache[blocks.long()].flatten(0, -2)[: before + rows.stop - rows.start]
        latent, rope = cached.split([impl.kv_lora_rank, impl.qk_rope_head_dim], 1)
        expanded = impl.kv_b_proj(latent.contiguous())[0].view(len(cached), impl.num_heads, -1)
        key, value = expanded.split([impl.qk_nope_head_dim, impl.v_head_dim], 2)
        key = torch.cat([key, rope[:, None].expand(-1, impl.num_heads, -1)], 2)
        visible = torch.ones(rows.stop - rows.start, len(cached), dtype=torch.bool).tril(before)
        heads_first = (own.transpose(0, 1) for own in (q[rows], key, value))
        output[rows] = (
            F.scaled_dot_product_attention(*heads_first, visible, scale=impl.scale).transpose(0, 1).flatten(1)
        )
