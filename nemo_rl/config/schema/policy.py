from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from nemo_rl.config.schema.generation import GenerationConfig
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.config.schema.section import Section, follows, inert, switched_off

_FLAT = "micro-batches are flat, with no padding"
ReplayKind = Literal["routed_experts", "selections", "kept_sets"]


class TokenizerConfig(Section):
    name: str = follows("policy.model_name")
    """A Hub name, a folder, or `bytes` for a built-in tokenizer that suits random weights."""
    chat_template: str | None = None
    """A Jinja template, or a `.jinja` file, in place of the tokenizer's own."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the template, such as `enable_thinking`."""
    trust_remote_code: bool = False
    """Run the Python files that come with the tokenizer, as Kimi's needs."""
    use_fastokens: Any = inert("it gives the same tokens")


class DynamicBatching(Section):
    is_optional = True

    enabled: bool = False
    """Fill micro-batches up to a number of tokens, and compute a group's prompt once."""
    train_mb_tokens: PositiveInt = follows("mul:${policy.max_total_sequence_length},${policy.train_micro_batch_size}")
    logprob_mb_tokens: PositiveInt = follows("mul:${policy.max_total_sequence_length},${policy.logprob_batch_size}")
    sequence_length_round: Any = inert(_FLAT)


class SequencePacking(DynamicBatching):
    enabled: bool = True
    """Fill micro-batches up to a number of tokens, and compute a group's prompt once."""
    algorithm: Any = inert("the gradient is the same for any packing")
    microbatch_order: Any = inert("the gradient is the same in any order")
    fuse_loss: Any = inert("the loss always runs on the packed batch")


class RouterReplay(Section):
    is_optional = True

    enabled: bool = False
    """Train with the experts that the engine chose for each token (R3)."""
    measure_only: bool = False
    """Record the engine's choices for `nemo-rl diagnose`, and train without them."""


class IndexerReplay(Section):
    is_optional = True

    enabled: bool = False
    """Train with the keys that the engine's sparse-attention indexer selected for each token."""
    measure_only: bool = False
    """Record the engine's choices for `nemo-rl diagnose`, and train without them."""


class SamplingReplay(Section):
    enabled: bool = True
    """With top-k or top-p, normalise over the tokens that the engine kept, wherever it can return them."""
    max_kept_tokens: PositiveInt = 1024
    """The largest kept set that is stored. The trainer computes a larger one again from its own logits."""


class RewardModelConfig(Section):
    is_optional = True

    enabled: bool = False
    """Give the model a head with one output in place of its logits. It is on in `rm` recipes, and in no others."""
    reward_model_type: Literal["bradley_terry", "regression"] = "bradley_terry"
    """A reward model is trained as `bradley_terry`, and a critic as `regression`."""


class PolicyConfig(Section):
    model_name: str = "Qwen/Qwen2.5-1.5B"
    """A Hub name, a model's folder, or an earlier run's checkpoint. To be checked, a `config.json` file will do."""
    model_checksum: str | None = None
    """The checksum that the checkpoint in `model_name` must have. Null: the one that it had when this run began."""
    hf_config_overrides: dict[str, Any] | None = Field(default_factory=dict)
    """Merged into the model's `config.json`, for the trainer and the engine alike."""
    model_family: str | None = None
    """Your function from `config.json` to the architecture, as `module.function` or `file.py:function`."""
    megatron_bridge: bool = False
    """Take the architecture from Megatron-Bridge's description of it, for a family that is not built in."""
    random_init: bool = False
    """Start from seeded random weights. The model needs only its `config.json`."""
    tokenizer: TokenizerConfig
    precision: Literal["bfloat16", "float32"] = "bfloat16"
    """The precision of weights and activations. The optimizer keeps float32 master weights."""

    max_total_sequence_length: int = Field(default=512, ge=3)
    """Prompt plus response, in tokens."""
    train_global_batch_size: PositiveInt = follows(
        "mul:${grpo.num_prompts_per_step},${grpo.num_generations_per_prompt}"
    )
    """Samples in one optimizer update."""
    train_micro_batch_size: PositiveInt = 4
    """Samples in one pass on one rank, when packing is off."""
    logprob_batch_size: PositiveInt = follows("policy.train_micro_batch_size")
    """Samples in one pass without gradients on one rank, when packing is off."""
    generation_batch_size: PositiveInt = 32
    """Responses that the embedded engine decodes at once."""
    logprob_chunk_size: PositiveInt | None = None
    """The tokens whose logits are computed at once. Null: as many as give 2^28 logits."""
    max_grad_norm: NonNegativeFloat | None = 1.0
    """Null or 0 turns clipping off."""

    sequence_packing: SequencePacking
    dynamic_batching: DynamicBatching
    router_replay: RouterReplay
    indexer_replay: IndexerReplay
    sampling_replay: SamplingReplay
    reward_model_cfg: RewardModelConfig
    megatron_cfg: MegatronConfig
    generation: GenerationConfig

    make_sequence_length_divisible_by: Any = inert(_FLAT)
    offload_optimizer_for_logprob: Any = inert("see `policy.megatron_cfg.optimizer.optimizer_cpu_offload`")
    dtensor_cfg: Any = switched_off("Megatron is the only training back end")
    optimizer: Any = inert("it configures DTensor; see `policy.megatron_cfg.optimizer`")
    scheduler: Any = inert("it configures DTensor; see `policy.megatron_cfg.scheduler`")
    draft: Any = switched_off(
        "training a draft is not implemented, though `speculative_config` drafts with a frozen one"
    )

    @property
    def replay_kinds(self) -> tuple[ReplayKind, ...]:
        """The choices that the engines record during training."""
        is_on: dict[ReplayKind, bool] = {
            "routed_experts": self.router_replay.enabled,
            "selections": self.indexer_replay.enabled,
            "kept_sets": self.sampling_replay.enabled and self._filters and not self.kept_sets_obstacle,
        }
        return tuple(kind for kind in is_on if is_on[kind])

    @property
    def measured_kinds(self) -> tuple[ReplayKind, ...]:
        """The choices that are recorded only to measure the mismatch, and that training leaves out."""
        sections: dict[ReplayKind, RouterReplay | IndexerReplay] = {
            "routed_experts": self.router_replay,
            "selections": self.indexer_replay,
        }
        return tuple(kind for kind, section in sections.items() if section.enabled and section.measure_only)

    @property
    def kept_sets_obstacle(self) -> str | None:
        """Why the engine can return none of the kept sets that top-k and top-p have."""
        generation, limit = self.generation, self.sampling_replay.max_kept_tokens
        if not self._filters:
            return None
        if generation.top_p == 1 and (generation.top_k or 0) > limit:
            return f"top_k is above policy.sampling_replay.max_kept_tokens = {limit}"
        for name in ("logits_processors", "enable_batch_sharded_sampling"):
            if generation.engine_kwargs.get(name):
                return f"vLLM returns none with {name}"
        return None

    @property
    def _filters(self) -> bool:
        return self.generation.top_p < 1 or self.generation.top_k is not None

    @property
    def engine_item_bytes(self) -> int:
        return 4 if self.engine_precision == "float32" else 2

    @property
    def engine_precision(self) -> str:
        """The precision of the engine's activations, and of the weights in a refit."""
        if not self.generation.engine.sets_precision:
            return self.precision
        return "bfloat16" if self.generation.in_fp8 else self.generation.vllm_cfg.precision

    @property
    def mtp_layers_needed(self) -> int:
        """The MTP layers that are trained, or that draft tokens."""
        return max(self.megatron_cfg.mtp_num_layers, self.generation.drafts_with_mtp)

    @property
    def item_bytes(self) -> int:
        return 4 if self.precision == "float32" else 2

    @property
    def batching_by_tokens(self) -> DynamicBatching | None:
        return next((section for section in (self.sequence_packing, self.dynamic_batching) if section.enabled), None)
