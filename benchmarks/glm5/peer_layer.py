"""The peer's layer: our layer's weights, the given kernels, and plain torch between them.

It borrows our router and our fused RoPE, since a peer with Transformer Engine would have fused ones too.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.policy.layers.tokens import TokenBatch


def moe_block(moe: nn.Module, experts: Callable[..., Tensor], batch: TokenBatch, x: Tensor) -> Tensor:
    gate, up = F.linear(x, moe.shared_experts.gate_up_proj.weight).chunk(2, 1)
    shared = F.linear(F.silu(gate) * up, moe.shared_experts.down_proj.weight)
    return shared + experts(x, *moe.gate(x, batch), moe.experts.gate_up_proj.weight, moe.experts.down_proj.weight)


def attention_block(block: nn.Module, attend: Callable, select: Callable, batch: TokenBatch, x: Tensor) -> Tensor:
    shape, indexer = block.shape, block.indexer
    q_latent, latent, k_rope = block.down_proj(x).split([shape.q_rank, shape.kv_rank, shape.rope_dim], 1)
    q_latent = block.q_a_layernorm(q_latent)
    with torch.no_grad():
        if len(x) <= indexer.shape.top_k:  # every key is selected
            slots = torch.arange(indexer.shape.top_k, dtype=torch.int32, device=x.device)
            keys = torch.where(slots <= slots[: len(x), None], slots, -1)
        else:
            query = batch.rotate(indexer.wq_b(q_latent).unflatten(1, (indexer.shape.heads, -1)))
            key = batch.rotate(indexer.k_norm(indexer.wk(x))[:, None])[:, 0]
            keys = select(query, key, indexer.weights_proj(x).float(), indexer.shape.top_k)
    query = batch.rotate(block.q_b_proj(q_latent).unflatten(1, (shape.heads, -1)), shape.nope_dim)
    latents = torch.cat([block.kv_a_layernorm(latent), batch.rotate(k_rope[:, None])[:, 0]], 1)
    return block.o_proj(attend(block.kv_b_proj.weight, query, latents, keys).flatten(1))


def peer_layer(
    layer: nn.Module, attend: Callable, select: Callable, experts: Callable, batch: TokenBatch, x: Tensor
) -> Tensor:
    x = x + attention_block(layer.self_attn, attend, select, batch, layer.attention_norm(x))
    return x + moe_block(layer.mlp, experts, batch, layer.mlp_norm(x))
