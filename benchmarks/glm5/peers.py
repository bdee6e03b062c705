"""Other libraries' kernels for a GLM-5 layer's three large parts, on one causal sequence.

Each imports its library as it is called, so one that is missing fails alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nemo_rl.kernels.gather_attention import attend_gathered_reference
from nemo_rl.kernels.indexer import highest_reference, index_scores_reference
from nemo_rl.models.architecture import LatentAttention

_SCORES_AT_ONCE = 1 << 28
Kernels = dict[str, Callable[..., Tensor]]


# Attention goes from queries, latents and each token's keys to each head's output, so it applies `kv_b_proj`.


def absorbed(kernel: Callable, shape: LatentAttention, up: Tensor, query: Tensor, latents: Tensor, keys: Tensor):
    to_key, to_value = up.unflatten(0, (shape.heads, -1)).split([shape.nope_dim, shape.value_dim], 1)
    q_nope, q_rope = query.split([shape.nope_dim, shape.rope_dim], 2)
    whole = torch.cat([torch.einsum("thd,hdc->thc", q_nope, to_key), q_rope], 2)
    return torch.einsum("thc,hdc->thd", kernel(whole, latents, keys, query.shape[2] ** -0.5, shape.kv_rank), to_value)


def dense(backend: SDPBackend, shape: LatentAttention, up: Tensor, query: Tensor, latents: Tensor, keys: Tensor):
    """Right only while every key is selected."""
    latent, k_rope = latents.split([shape.kv_rank, shape.rope_dim], 1)
    k_nope, value = F.linear(latent, up).unflatten(1, (shape.heads, -1)).split([shape.nope_dim, shape.value_dim], 2)
    key = torch.cat([k_nope, k_rope[:, None].expand(-1, shape.heads, -1)], 2)
    with sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in (query, key, value)), is_causal=True)
    return out[0].transpose(0, 1)


class _CudnnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable, query: Tensor, latents: Tensor, keys: Tensor, scale: float) -> Tensor:
        counts = (keys >= 0).sum(1, dtype=torch.int32)
        out, lse = forward(query, latents, keys, counts, scale)
        ctx.save_for_backward(query, latents, out, lse, keys, counts)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        from cudnn import DSA

        query, latents, out, lse, keys, counts = ctx.saved_tensors
        no_sinks = lse.new_full(query.shape[1:2], -torch.inf)
        found = DSA.sparse_attention_backward_wrapper(
            query, latents, out, d_out, lse, no_sinks, keys, ctx.scale, counts
        )
        return None, found["dq"], found["dkv"], None, None


def _flash_mla_forward(query: Tensor, latents: Tensor, keys: Tensor, counts: Tensor, scale: float) -> tuple:
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

    out, _, lse = flash_mla_sparse_fwd(query, latents[:, None], keys[:, None], scale, topk_length=counts)
    return out, lse


def _cudnn_forward(query: Tensor, latents: Tensor, keys: Tensor, counts: Tensor, scale: float) -> tuple:
    from cudnn import DSA

    found = DSA.sparse_attention_forward_wrapper(query, latents, keys, topk_length=counts, softmax_scale=scale)
    return found["out"], found["lse"]


def _with_cudnn(forward: Callable, heads: int, query: Tensor, latents: Tensor, keys: Tensor, scale: float, _: int):
    padded = F.pad(query, (0, 0, 0, heads - query.shape[1])) if heads > query.shape[1] else query
    return _CudnnBackward.apply(forward, padded, latents, keys, scale)[:, : query.shape[1]]


def _tilelang(query: Tensor, latents: Tensor, keys: Tensor, scale: float, rank: int) -> Tensor:
    from megatron.core.transformer.experimental_attention_variant.ops import tilelang_dsa

    batched = query[:, None], latents[:, None, None], keys[None]
    return tilelang_dsa.run_fused_absorbed_sparse_attention(*batched, scale, rank).squeeze(1)


def _plain_attention(query: Tensor, latents: Tensor, keys: Tensor, scale: float, rank: int) -> Tensor:
    return attend_gathered_reference(query[..., :rank], query[..., rank:], latents, keys, scale)


def attention_kernels(shape: LatentAttention, tokens: int, on_gpu: bool, tilelang: bool) -> Kernels:
    kernels = {"TileLang": _tilelang} if tilelang else {} if on_gpu else {"plain torch": _plain_attention}
    for heads in sorted({shape.heads, 64}) * on_gpu:  # Megatron pads a shard's heads to 64
        ending = ", padded" * (heads > shape.heads)
        kernels[f"FlashMLA and cuDNN{ending}"] = partial(_with_cudnn, _flash_mla_forward, heads)
        kernels[f"cuDNN{ending}"] = partial(_with_cudnn, _cudnn_forward, heads)
    found = {name: partial(absorbed, kernel, shape) for name, kernel in kernels.items()}
    if tokens <= shape.indexer.top_k:
        found["FlashAttention, dense"] = partial(dense, SDPBackend.FLASH_ATTENTION, shape)
        found |= {"cuDNN, dense": partial(dense, SDPBackend.CUDNN_ATTENTION, shape)} if on_gpu else {}
    return found


# An indexer gives each token's keys, in any order, followed by -1 where it has fewer than `top_k`.


def _in_chunks(select: Callable, query: Tensor, key: Tensor, weights: Tensor, top_k: int) -> Tensor:
    stops, step = torch.arange(1, len(key) + 1, dtype=torch.int32, device=key.device), _SCORES_AT_ONCE // len(key)
    chunks = (slice(start, min(start + step, len(key))) for start in range(0, len(key), step))
    return torch.cat([select(query[rows], key[: rows.stop], weights[rows], stops[rows], top_k) for rows in chunks])


def _cudnn_indexer(query: Tensor, key: Tensor, weights: Tensor, stops: Tensor, top_k: int) -> Tensor:
    from cudnn import DSA

    batched = query[None], key[None, :, None], weights[None]
    scores = DSA.indexer_forward_wrapper(*batched, ratio=1, q_causal_offsets=stops[:1] - 1)["scores"][0]
    return DSA.indexer_top_k_wrapper(scores, stops, top_k, return_val=False)["indices"]


def _deep_gemm_indexer(query: Tensor, key: Tensor, weights: Tensor, stops: Tensor, top_k: int) -> Tensor:
    """In FP8, as vLLM runs it. The values are near 1, so they are given no scales, which favours it."""
    from vllm import _custom_ops
    from vllm.utils.deep_gemm import fp8_fp4_mqa_logits

    starts, keys = torch.zeros_like(stops), stops.new_full((len(query), top_k), -1)
    operands = (query.to(torch.float8_e4m3fn), None), (key.to(torch.float8_e4m3fn), weights.new_ones(len(key)))
    scores = fp8_fp4_mqa_logits(*operands, weights, starts, stops, len(key))
    _custom_ops.top_k_per_row_prefill(scores, starts, stops, keys, len(query), *scores.stride(), top_k)
    return keys


def _tilelang_indexer(query: Tensor, key: Tensor, weights: Tensor, top_k: int) -> Tensor:
    from megatron.core.transformer.experimental_attention_variant.ops import tilelang_dsa

    stops = torch.arange(1, len(key) + 1, dtype=torch.int32, device=key.device)
    batched = query[:, None], key[:, None], weights.to(key.dtype)[:, None]
    return tilelang_dsa.run_fused_qk_topk(*batched, top_k, torch.zeros_like(stops), stops, 8192)[0]


def _plain_indexer(query: Tensor, key: Tensor, weights: Tensor, stops: Tensor, top_k: int) -> Tensor:
    visible = torch.arange(len(key), device=key.device) < stops[:, None]
    return highest_reference(index_scores_reference(query, key, weights), visible, top_k)


def indexer_kernels(on_gpu: bool, tilelang: bool) -> Kernels:
    kernels = {"cuDNN": _cudnn_indexer, "DeepGEMM and vLLM": _deep_gemm_indexer} if on_gpu else {}
    found = {name: partial(_in_chunks, own) for name, own in (kernels or {"plain torch": _plain_indexer}).items()}
    return found | ({"TileLang": _tilelang_indexer} if tilelang else {})


# Experts go from the tokens, with each one's experts and their weights, to the weighted sums.


def _sonic_experts(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    tokens = torch.arange(choices.numel(), dtype=torch.int32, device=x.device) // choices.shape[1]
    routing = weights.flatten(), tokens, choices.flatten().int()
    matrices = gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
    stream = torch.cuda.current_stream().cuda_stream
    return moe_general_routing_inputs(
        x, *routing, *matrices, len(down), stream, ActivationType.SWIGLU, concat_layout=True
    )[0]


def _grouped_experts(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    experts, order = choices.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    tokens = order // choices.shape[1]
    gate, up = torch._grouped_mm(x[tokens], gate_up.mT, ends).chunk(2, 1)
    out = torch._grouped_mm(F.silu(gate) * up * weights.flatten()[order, None].to(x.dtype), down.mT, ends)
    return torch.zeros_like(x).index_add_(0, tokens, out)


def expert_kernels(on_gpu: bool) -> Kernels:
    return {"torch's grouped products": _grouped_experts} | ({"SonicMoE": _sonic_experts} if on_gpu else {})
