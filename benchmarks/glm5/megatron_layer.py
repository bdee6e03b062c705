"""Megatron's own layer over our layer's weights: TileLang attention, grouped experts, and no Transformer Engine."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from glm5.layers import DEVICE, Layers
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_config import MLATransformerConfig
from torch import Tensor, nn


class _Projection(nn.Linear):
    def __init__(self, inputs: int, outputs: int, **unused: Any) -> None:
        super().__init__(inputs, outputs, bias=False, device=DEVICE)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return F.linear(x, self.weight), None


class _Experts(nn.Module):
    def __init__(self, count: int, config: MLATransformerConfig, **unused: Any) -> None:
        super().__init__()
        self.gate_up, self.down = nn.Parameter(), nn.Parameter()

    def forward(self, x: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        ends = counts.to(x.device, non_blocking=True).cumsum(0, dtype=torch.int32)
        gate, up = torch._grouped_mm(x, self.gate_up.mT, ends).chunk(2, 1)
        return torch._grouped_mm(F.silu(gate) * up * weights[:, None].to(x.dtype), self.down.mT, ends), None


class _Norm:
    def __new__(cls, config: MLATransformerConfig, hidden_size: int, eps: float, **unused: Any) -> Any:
        norm = (nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm)(hidden_size, eps)
        norm.returns_residual = False
        return norm


class _Provider(LocalSpecProvider):
    def linear(self) -> type:
        return _Projection

    def layer_norm(self, *args: Any, **unused: Any) -> type:
        return _Norm

    def grouped_mlp_modules(self, *args: Any, **unused: Any) -> type:
        return _Experts


def _config(layers: Layers) -> MLATransformerConfig:
    model = layers.shape
    attention, indexer, experts = model.attention, model.indexer, model.experts_in(0)
    plain = {"add_bias_linear": False, "hidden_dropout": 0.0, "attention_dropout": 0.0, "apply_rope_fusion": False}
    return MLATransformerConfig(
        num_layers=1, hidden_size=model.hidden_size, ffn_hidden_size=model.mlp_size, normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps, gated_linear_unit=True, activation_func=F.silu, bf16=True,
        params_dtype=torch.bfloat16, transformer_impl="local", gradient_accumulation_fusion=False,
        perform_initialization=False, **plain,

        num_attention_heads=attention.heads, q_lora_rank=attention.q_rank, kv_lora_rank=attention.kv_rank,
        qk_head_dim=attention.nope_dim, qk_pos_emb_head_dim=attention.rope_dim, v_head_dim=attention.value_dim,
        qk_layernorm=True, rope_type="rope", rotary_base=model.rope.theta, rotary_scaling_factor=1.0,

        experimental_attention_variant="dsa", dsa_kernel_backend="tilelang", dsa_indexer_n_heads=indexer.heads,
        dsa_indexer_head_dim=indexer.head_dim, dsa_indexer_topk=indexer.top_k, dsa_indexer_loss_coeff=0.0,
        dsa_indexer_rope_interleaved=True, dsa_indexer_rotate_activation=False, dsa_indexer_k_norm_epsilon=1e-6,

        num_moe_experts=experts.count, moe_router_topk=experts.per_token, moe_ffn_hidden_size=experts.size,
        moe_shared_expert_intermediate_size=experts.shared_size, moe_router_topk_scaling_factor=experts.scale,
        moe_router_score_function="sigmoid", moe_router_dtype="fp32", moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
    )  # fmt: skip


def _weights(layers: Layers) -> dict[str, Tensor]:
    """Ours, under Megatron's names. The router's bias is zero, and is left out."""
    layer, shape = layers.ours, layers.shape.attention
    attention, indexer, moe = layer.self_attn, layer.self_attn.indexer, layer.mlp
    modules = {
        "input_layernorm": layer.attention_norm,
        "self_attention.q_layernorm": attention.q_a_layernorm,
        "self_attention.kv_layernorm": attention.kv_a_layernorm,
        "self_attention.linear_q_up_proj": attention.q_b_proj,
        "self_attention.linear_kv_up_proj": attention.kv_b_proj,
        "self_attention.linear_proj": attention.o_proj,
        "self_attention.core_attention.indexer.linear_wq_b": indexer.wq_b,
        "self_attention.core_attention.indexer.linear_wk": indexer.wk,
        "self_attention.core_attention.indexer.k_norm": indexer.k_norm,
        "self_attention.core_attention.indexer.linear_weights_proj": indexer.weights_proj,
        "pre_mlp_layernorm": layer.mlp_norm,
        "mlp.router": moe.gate,
        "mlp.shared_experts.linear_fc1": moe.shared_experts.gate_up_proj,
        "mlp.shared_experts.linear_fc2": moe.shared_experts.down_proj,
    }
    return {f"{name}.weight": module.weight for name, module in modules.items()} | {
        "self_attention.linear_q_down_proj.weight": attention.down_proj.weight[: shape.q_rank],
        "self_attention.linear_kv_down_proj.weight": attention.down_proj.weight[shape.q_rank :],
        "self_attention.core_attention.indexer.k_norm.bias": indexer.k_norm.bias,
        "mlp.experts.gate_up": moe.experts.gate_up_proj.weight,
        "mlp.experts.down": moe.experts.down_proj.weight,
    }


def build_megatron_layer(layers: Layers) -> nn.Module:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config, weights = _config(layers), _weights(layers)
    (spec,) = specs.get_transformer_layer_with_experimental_attention_variant_spec(config, _Provider())
    attention = spec.submodules.self_attention.submodules  # it knows the down projections by their class
    attention.linear_q_down_proj = attention.linear_kv_down_proj = tensor_parallel.ColumnParallelLinear
    groups = ProcessGroupCollection.use_mpu_process_groups()
    layer: nn.Module = build_module(spec, config=config, layer_number=1, pg_collection=groups).to(DEVICE)
    for name, parameter in layer.named_parameters():
        parameter.data = weights[name].detach()
        parameter.requires_grad_(weights[name].requires_grad)
    return layer.train()
