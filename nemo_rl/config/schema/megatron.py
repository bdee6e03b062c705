from typing import Any, Literal, get_args

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from nemo_rl.config.schema.fp8 import Fp8Config
from nemo_rl.config.schema.layout import LayoutConfig
from nemo_rl.config.schema.loop import Limit
from nemo_rl.config.schema.optimizer import OptimizerConfig
from nemo_rl.config.schema.peft import PeftConfig
from nemo_rl.config.schema.section import Inert, Refused, Section, follows, inert, only, or_else

SPARSE_KERNEL = "policy.megatron_cfg.sparse_attention_kernel"
INDEXER_LOSS = "policy.megatron_cfg.model_overrides.dsa_indexer_loss_coeff"
FSDP = "policy.megatron_cfg.distributed_data_parallel_config.use_custom_fsdp"
AttentionPart = Literal["attn_norm", "qkv_linear", "core_attn", "attn_proj"]
Block = Literal["layer", "core_attn", "mlp", "moe"]
CpCommType = Literal["all_gather", "allgather", "a2a", "p2p", "a2a+p2p"]
Kernel = Literal[
    "attention", "mask", "indexer", "permutation", "swiglu", "rotation", "logprobs", "gradient_sums", "fp8", "quantised"
]
_BLOCKS = {"mlp": "mlp"} | dict.fromkeys(["core_attn", "mla_up_proj", "layernorm"], "core_attn")
_BLOCKS |= dict.fromkeys(["moe", "moe_act", "shared_experts"], "moe")


class SchedulerConfig(Section):
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = "constant"
    lr_decay_iters: Limit = or_else(1000, "grpo.max_num_steps")
    """The learning rate decays until this step. Schedules count steps, not updates. Null means `max_num_steps`."""
    lr_warmup_iters: NonNegativeInt = 13
    """The learning rate rises linearly from `lr_warmup_init` to `optimizer.lr` over this many steps."""
    lr_warmup_init: NonNegativeFloat = 5e-7
    start_weight_decay: NonNegativeFloat = follows("policy.megatron_cfg.optimizer.weight_decay")
    end_weight_decay: NonNegativeFloat = follows("policy.megatron_cfg.optimizer.weight_decay")
    """Weight decay goes from `start_weight_decay` to this value, which it reaches at `lr_decay_iters`."""
    weight_decay_incr_style: Literal["constant", "linear", "cosine"] = "constant"


class DataParallelConfig(Section):
    grad_reduce_in_fp32: bool = True
    """Accumulate and reduce gradients in float32."""
    reduce_scatter_with_fp32_accumulation: bool = False
    """Send gradients between data-parallel ranks as stochastically rounded bfloat16, and sum them in float32."""
    overlap_grad_reduce: bool = True
    """Reduce each bucket of gradients as soon as an update's last backward pass has left it. This does not apply to an
    adapter, whose gradients are small, or to a majority vote."""
    overlap_param_gather: bool = True
    """Gather the updated weights during the next pass. A refit, a save and all else first wait for them."""
    bucket_size: PositiveInt | None = None
    """A bucket has at least this many elements. Null means 40 million, or a million for each data-parallel rank."""
    use_custom_fsdp: bool = False
    """Shard a dense model's weights and gradients too over the data- and context-parallel ranks. See parallelism.md."""
    data_parallel_sharding_strategy: Any = only("optim_grads_params", "FSDP shards all three; turn it off for `optim`")

    @classmethod
    def unread(cls, name: str, values: dict[str, Any]) -> Inert | None:
        if name == "data_parallel_sharding_strategy" and not values.get("use_custom_fsdp"):
            return Inert("it configures FSDP")
        if name.startswith(("overlap_", "bucket_size")) and values.get("use_custom_fsdp"):
            return Inert("FSDP always gathers and reduces a layer at a time, beside computation")
        if name == "overlap_grad_reduce" and values.get("reduce_scatter_with_fp32_accumulation"):
            return Inert("rounded gradients are reduced in the update")
        return None

    def bucket_elements(self, data_parallel_ranks: int) -> int:
        return self.bucket_size or 1_000_000 * max(40, data_parallel_ranks)


class SaveConfig(Section):
    async_save: bool = True
    """Copy each rank's shard of a checkpoint to the host, and write it while training goes on."""


class ModelOverrides(Section):
    other_keys = Refused("Megatron's own layers are not used; see `policy.hf_config_overrides`", neutral=())

    dsa_indexer_loss_coeff: NonNegativeFloat | None = 0.0
    """The weight of the loss that trains a LoRA adapter on sparse attention's indexer. See indexer.md."""

    dsa_indexer_use_sparse_loss: Any = only(True, "the indexer's loss covers only the selected keys")
    dsa_indexer_rope_interleaved: Any = only(True, "the indexer is implemented as GLM-5 has it")
    dsa_indexer_k_norm_epsilon: Any = only(1e-6, "the indexer is implemented as GLM-5 has it")

    @classmethod
    def unread(cls, name: str, values: dict[str, Any]) -> Inert | None:
        is_unread = name == "dsa_indexer_use_sparse_loss" and not values.get("dsa_indexer_loss_coeff")
        return Inert("the indexer is not trained") if is_unread else None


class FrozenParts(Section):
    other_keys = Refused("freezing a part of the language model is not implemented")


class MegatronConfig(LayoutConfig):
    overlap_p2p_comm: bool = True
    """In an interleaved pipeline, send and receive between stages while the next chunk computes."""
    moe_token_dispatcher_type: Literal["alltoall", "allgather", "flex"] = "alltoall"
    """This chooses how tokens reach their experts. `flex` means DeepEP with `moe_enable_deepep`, and otherwise
    `alltoall`, which gives the same sums as HybridEP."""
    moe_enable_deepep: bool = False
    """Dispatch tokens to experts through DeepEP, which must be installed."""
    moe_dispatch_chunks: PositiveInt = 2
    """Under expert parallelism, a rank's tokens travel in this many chunks, so that one chunk's experts compute while
    the others travel. DeepEP takes them in one."""
    cp_comm_type: CpCommType | tuple[CpCommType, ...] | None = None
    """How attention crosses context ranks: `all_gather` (or null) gathers the keys, `a2a` trades tokens for heads
    (Ulysses), and `p2p` passes keys round a ring. A list has one for each layer. See long-context.md."""

    mtp_num_layers: Literal[0, 1] = 0
    """With 1, the model's multi-token prediction (MTP) layer is trained too."""
    mtp_loss_scaling_factor: NonNegativeFloat = 0.0
    """The MTP loss is added to the policy's loss with this weight."""
    mtp_detach_heads: bool = False
    """The MTP loss trains only the MTP layer, and no weight that the layer shares with the model."""

    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    recompute_granularity: Literal["full", "selective"] = "full"
    """`full` recomputes whole layers, and `selective` only the `recompute_modules`."""
    recompute_modules: (
        tuple[Literal["core_attn", "mlp", "moe", "mla_up_proj", "layernorm", "moe_act", "shared_experts"], ...] | None
    ) = None
    """`selective` recomputes the whole block (attention, MLP or MoE) of each name here. Null means `core_attn`."""
    fine_grained_activation_offloading: bool = False
    """Keep the activations of `offload_modules` on the host until the backward pass."""
    offload_modules: tuple[AttentionPart | Literal["mlp_norm", "expert_fc1", "moe_act"], ...] | None = None
    """The first four names each offload the attention block, and the others the MLP or MoE block. Null means both."""
    freeze_moe_router: bool = True
    """Do not train the weights of the MoE router."""
    moe_router_dtype: Literal["fp32", "fp64"] | None = "fp32"
    """The router computes in this type. Null, for the model's own precision, is refused if the model has experts."""
    moe_router_load_balancing_type: str | None = "none"
    """There is no load-balancing loss, so a model with experts needs `none`. A dense model has no router to balance."""
    moe_router_bias_update_rate: NonNegativeFloat | None = 0
    """The router's bias is frozen, so a model with experts needs 0. A dense model has no such bias."""
    empty_unused_memory_level: Literal[0, 1, 2] = 0
    """Free cached GPU memory when an engine needs it (0), after updates and forward passes (1), or always (2)."""
    reference_kernels: tuple[Kernel, ...] = ()
    """Replace these kernels with slower plain torch on a GPU too, to rule them out as the cause of a fault."""
    sparse_attention_kernel: Literal["triton", "tilelang", "cudnn"] = "triton"
    """`triton` is the built-in sparse-attention kernel. `tilelang` and `cudnn` (which needs FlashMLA) are Megatron's,
    and serve the tokens beyond `index_topk`. The indexer is always the built-in one."""
    deterministic_mode: bool = False
    """Allow only operations that repeat bit for bit, in the trainer and in the embedded engine."""
    env_vars: dict[str, str] | None = None
    """These environment variables are set in every policy worker."""
    fp8_cfg: Fp8Config
    first_last_layers_bf16: bool = False
    """Keep the first and last layers out of FP8 training."""
    num_layers_at_start_in_bf16: NonNegativeInt = 1
    num_layers_at_end_in_bf16: NonNegativeInt = 1
    model_overrides: ModelOverrides | None = None
    freeze_config: FrozenParts | None = None
    peft: PeftConfig
    checkpoint: SaveConfig
    optimizer: OptimizerConfig
    scheduler: SchedulerConfig
    distributed_data_parallel_config: DataParallelConfig

    enabled: Any = only(True, "Megatron is the only training back end")
    sequence_parallel: Any = inert("tensor parallelism always shards the sequence too")
    pipeline_dtype: Any = inert("`policy.precision` decides")
    moe_router_enable_expert_bias: Any = inert("the model's config decides")
    moe_per_layer_logging: Any = inert("there is no load-balancing loss to log")
    mtp_use_repeated_layer: Any = inert("at most one MTP layer is trained")
    force_reconvert_from_hf: Any = inert("weights load with no conversion step")
    use_gloo_process_groups: Any = inert("the device decides")
    use_fused_linear_logprobs: Any = inert("the head is always chunked")
    fused_linear_logprobs_chunk_size: Any = inert("see `policy.logprob_chunk_size`")
    defer_fp32_logits: Any = inert("logits become float32 a chunk at a time")
    moe_grouped_gemm: Any = inert("the layers have their own kernels")

    @classmethod
    def unread(cls, name: str, values: dict[str, Any]) -> Inert | None:
        interleaves = values.get("virtual_pipeline_model_parallel_size") or values.get("pipeline_model_parallel_layout")
        if name == "overlap_p2p_comm" and not interleaves:
            return Inert("the pipeline is not interleaved")
        if name.endswith("_bf16") and not (values.get("fp8_cfg") or {}).get("enabled"):
            return Inert("it applies to FP8 training only")
        if name.endswith("_in_bf16") and not values.get("first_last_layers_bf16"):
            return Inert("`first_last_layers_bf16` is off")
        return None

    @property
    def indexer_loss_coeff(self) -> float:
        return (self.model_overrides and self.model_overrides.dsa_indexer_loss_coeff) or 0.0

    def recomputes(self, block: Block) -> bool:
        if self.recompute_granularity == "full":
            return self.activation_checkpointing and block == "layer"
        return self.activation_checkpointing and block in map(_BLOCKS.get, self.recompute_modules or ("core_attn",))

    def offloads(self, block: Block) -> bool:
        if not self.fine_grained_activation_offloading or self.recomputes("layer"):
            return self.fine_grained_activation_offloading and block == "layer"  # only its input is kept
        in_attention = {name in get_args(AttentionPart) for name in self.offload_modules or ("core_attn", "moe_act")}
        return block != "layer" and (block == "core_attn") in in_attention
