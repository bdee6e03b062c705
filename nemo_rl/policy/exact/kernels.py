"""vLLM's batch-invariant kernels, called as its models call them. None of them has a gradient.

Only the trainer's exact mode imports this, and generation/vllm/exact.py makes the engines choose the same kernels.
"""

import os
from dataclasses import asdict
from functools import cache
from typing import Any

os.environ["VLLM_BATCH_INVARIANT"] = "1"  # some kernels read it once, as they load

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.determinism.batch_invariant import linear_batch_invariant, rms_norm_batch_invariant
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import fused_grouped_topk
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature
from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

from nemo_rl.models.architecture import Experts, Llama3Scaling, Rope, Yarn
from nemo_rl.policy.exact.sequences import Sequences


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear_batch_invariant(x, weight, bias)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm_batch_invariant(x, weight, eps)


def norm_of_sum(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """vLLM adds the residual in this kernel, and rounds the sum first. So `x` can be that sum, with a residual of 0."""
    out = x.clone(memory_format=torch.contiguous_format)
    return rms_norm_batch_invariant(out, weight, eps, residual=torch.zeros_like(out))[0]


def rotate(x: Tensor, positions: Tensor, rope: Rope, context: int) -> Tensor:
    """`x` is [tokens, heads, dim]."""
    out, dim = x.clone(memory_format=torch.contiguous_format), x.shape[2]
    ops.rotary_embedding(positions, out.flatten(1), None, dim, _angles(rope, dim, context, x.dtype, x.device), True)
    return out


@cache
def _angles(rope: Rope, head_dim: int, context: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """vLLM's table of cosines and sines. It is computed on the GPU, whose last bits are not the host's."""
    parameters: dict[str, Any] = {"rope_theta": rope.theta, "rope_dim": rope.dim}
    if isinstance(rope.scaling, Yarn | Llama3Scaling):
        parameters |= asdict(rope.scaling) | {"original_max_position_embeddings": rope.scaling.original_context}
    if isinstance(rope.scaling, Yarn):
        parameters |= {"rope_type": "yarn", "attention_factor": rope.scaling.magnitude}
    if isinstance(rope.scaling, Llama3Scaling):
        parameters |= {"rope_type": "llama3"}
    with set_current_vllm_config(VllmConfig()), device:
        return get_rope(head_dim, context, rope_parameters=parameters, dtype=dtype).cos_sin_cache


def attend(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences) -> Tensor:
    """The keys and values pose as a paged cache with one token in each block."""
    out = query.new_empty(query.shape)
    unified_attention(
        query,
        key[:, None],
        value[:, None],
        out,
        cu_seqlens_q=sequences.query_starts,
        max_seqlen_q=len(query),
        seqused_k=sequences.key_counts,
        max_seqlen_k=len(key),
        softmax_scale=query.shape[2] ** -0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=sequences.keys,
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
    )
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    torch.ops._C.silu_and_mul(out, gate_up)
    return out


def route(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, without `shape.scale`. Sigmoid scores have a correction `bias`."""
    if bias is None:
        weights, choices, _ = fused_topk(x, linear(x, weight), shape.per_token, shape.normalize)
    else:
        logits, groups = linear(x.float(), weight.float()), (shape.groups, shape.groups_per_token)
        weights, choices = fused_grouped_topk(x, logits, shape.per_token, shape.normalize, bias, *groups, "sigmoid")
    return choices.long(), weights


def experts(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
    """Each row's weighted output from one expert. `weights` and `choices` are [rows, 1]."""
    return fused_experts(x, gate_up, down, weights, choices.int())


def sum_of_experts(outputs: Tensor) -> Tensor:
    """`outputs` is [tokens, top-k, hidden]."""
    out = outputs.new_empty(len(outputs), outputs.shape[2])
    ops.moe_sum(outputs, out)
    return out


def scaled(logits: Tensor, temperature: float) -> Tensor:
    """The logits in float32, divided by the temperature."""
    out = logits.to(torch.float32, copy=True)
    apply_temperature(out, out.new_zeros(len(out), dtype=torch.int32), out.new_full((1,), temperature))
    return out


def logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    """The order of its sum depends on the type of the logits."""
    return compute_token_logprobs(logits, labels[:, None])[:, 0]
