from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from nemo_rl.config.schema.engines import ENGINE_TYPES, EngineType
from nemo_rl.config.schema.refit import DeltaRefitConfig
from nemo_rl.config.schema.section import Section, follows, inert, only

_PORTS = "free ports are chosen by the system"
_NO_HTTP = "weights never travel over HTTP"
_NO_VLLM_METRICS = "vLLM's own metrics are not collected"

LAYERS_IN_BF16 = ("num_first_layers_in_bf16", "num_last_layers_in_bf16")
EAGLE = "eagle3"  # vLLM's name for the method
EngineOffload = Literal["nothing", "cache", "everything"]


class VllmConfig(Section):
    precision: Literal["bfloat16", "float32", "fp8"] = follows("policy.precision")
    """`fp8` is e4m3 in blocks of 128 x 128. The embedded engine heeds only that value, and rounds its weights so."""
    num_first_layers_in_bf16: NonNegativeInt = 0
    num_last_layers_in_bf16: NonNegativeInt = 0
    quantization_ignored_layer_kws: tuple[Annotated[str, Field(min_length=1)], ...] | None = None
    """Matrices whose name holds one of these stay out of FP8. `*` is any text."""
    pow2_weight_scaling_factors: bool = False
    """Round FP8's scales up to powers of two. Always on where vLLM uses DeepGEMM, which would round again."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "fp8_ds_mla"] = "auto"
    """In FP8, each token has scales of its own. Latent attention has such a cache only if it is sparse."""
    tensor_parallel_size: PositiveInt = 1
    pipeline_parallel_size: PositiveInt = 1
    expert_parallel_size: PositiveInt = 1
    """1, or a multiple of `tensor_parallel_size`: that many ranks share the experts, as data-parallel engines."""
    gpu_memory_utilization: float = Field(default=0.6, gt=0, le=1)
    """The most of a GPU that an engine takes. Its cache is no larger than a step can fill."""
    max_model_len: PositiveInt = follows("policy.max_total_sequence_length")
    enforce_eager: bool = False
    enable_prefix_caching: bool | None = None
    """Null leaves the choice to vLLM. Every refit empties the cache."""
    env_vars: dict[str, str] | None = None
    """Environment variables for every vLLM worker."""

    logprobs_mode: Any = only("processed_logprobs", "the loss needs the distribution that was really sampled")
    use_deep_gemm: Any = inert("vLLM chooses its kernels; `env_vars` can set VLLM_USE_DEEP_GEMM")
    async_engine: Any = inert("the engine is always asynchronous")
    use_tqdm: Any = inert("the console shows progress")
    enable_vllm_metrics_logger: Any = inert(_NO_VLLM_METRICS)
    vllm_metrics_logger_interval: Any = inert(_NO_VLLM_METRICS)
    http_refit_api_key_env_var: Any = inert(_NO_HTTP)
    http_refit_server_port: Any = inert(_NO_HTTP)
    zmq_refit_server_port: Any = inert(_PORTS)
    reset_encoder_cache_after_weight_update: Any = inert("the models are text-only")


class EngineResources(Section):
    gpus_per_node: NonNegativeInt | None = None
    """GPUs of a single-node cluster that go to generation. Under `cluster.ranks_per_gpu`, it counts ranks."""
    num_nodes: PositiveInt | None = None
    """Nodes of a larger cluster that go to generation."""


class ColocationConfig(Section):
    enabled: bool = True
    """The engines share the policy's devices, so generation and training alternate."""
    offload_policy: bool | None = None
    """Move the policy to the host while the engines generate. Null: as much of it as the memory plan asks for."""
    offload_engine: EngineOffload | None = None
    """What an engine gives up while the policy trains. Null: as little as the memory plan allows."""
    resources: EngineResources


class GuardConfig(Section):
    max_logprob_error: PositiveFloat | None = None
    """Stop when sampler and trainer differ by more, on average over a step's tokens. Null: by precision."""
    max_drift_per_step: NonNegativeFloat = 0.25
    """With asynchronous rollouts, that limit grows by this much for each step of their age."""
    max_probe_error: PositiveFloat | None = None
    """The limit for the probe sequence after a refit."""
    max_adapter_error: PositiveFloat = 0.5
    """The limit for LoRA's probe adapters at start-up, as a share of their effect. An ignored adapter gives 1."""


class GenerationConfig(Section):
    backend: Literal["vllm", "transformers"] = "vllm"
    """`transformers` is the embedded engine."""
    max_new_tokens: PositiveInt = follows("policy.max_total_sequence_length")
    temperature: float = Field(default=1.0, ge=0.01)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: PositiveInt | None = None
    val_temperature: NonNegativeFloat = follows(".temperature")
    """0 is greedy."""
    val_top_p: Annotated[float, Field(gt=0, le=1)] = follows(".top_p")
    val_top_k: PositiveInt | None = follows(".top_k")
    stop_token_ids: tuple[NonNegativeInt, ...] | None = None
    """Null: the end-of-text tokens of the model, its generation config and its tokenizer."""
    stop_strings: tuple[Annotated[str, Field(min_length=1)], ...] | None = None
    exact: bool = False
    """The sampler's and the trainer's log-probabilities are equal to the bit, or the run stops. See exact.md."""
    cpu_replicas: PositiveInt = 1
    """Engine replicas when there are no GPUs. With GPUs there are as many as fit."""
    refit_bucket_mb: PositiveFloat = 512
    """Weights move in buckets of this size. A buffer holds two of them, or the largest tensor."""
    delta_refit: DeltaRefitConfig
    colocated: ColocationConfig
    guard: GuardConfig
    vllm_cfg: VllmConfig
    vllm_kwargs: dict[str, Any] | None = Field(default_factory=dict)
    """Further arguments of vLLM's engine."""

    refit_transport: Any = only(None, "refits use CUDA IPC when colocated and NCCL otherwise; see also `delta_refit`")
    refit_cfg: Any = inert("it configures other transports")
    port_range_low: Any = inert(_PORTS)
    port_range_high: Any = inert(_PORTS)
    mcore_generation_config: Any = inert("it configures another engine")
    real_quant_export_cpu_offload: Any = inert("ModelOpt is not used")

    @property
    def engine(self) -> EngineType:
        return ENGINE_TYPES[self.backend]

    @property
    def engine_kwargs(self) -> dict[str, Any]:
        """`vllm_kwargs`, if the engine takes them."""
        return (self.vllm_kwargs or {}) if self.engine.takes_kwargs else {}

    @property
    def has_fp8_cache(self) -> bool:
        return self.engine.fp8_kernels and self.vllm_cfg.kv_cache_dtype != "auto"

    @property
    def in_fp8(self) -> bool:
        return self.vllm_cfg.precision == "fp8"

    @property
    def rounds_to_fp8(self) -> bool:
        return self.in_fp8 or self.has_fp8_cache

    @property
    def speculation(self) -> Any:
        """vLLM's `speculative_config`."""
        return self.engine_kwargs.get("speculative_config")

    @property
    def drafts_with_mtp(self) -> bool:
        return isinstance(self.speculation, dict) and self.speculation.get("method") != EAGLE

    @property
    def draft_model(self) -> str | None:
        """The folder or Hub name of an EAGLE draft."""
        name = self.speculation.get("model") if isinstance(self.speculation, dict) else None
        return name if isinstance(name, str) and not self.drafts_with_mtp else None

    @field_validator("top_k", "val_top_k", mode="before")
    @classmethod
    def _minus_one_is_off(cls, value: Any) -> Any:
        return None if value == -1 else value
