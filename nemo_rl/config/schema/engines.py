"""What each generation engine can do. Other code asks for a capability, and never compares an engine's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineType:
    backend: str  # its name in `policy.generation.backend`
    class_path: str
    shards: bool = False  # a model over several devices, by tensor, pipeline and expert parallelism
    has_subprocesses: bool = False
    takes_kwargs: bool = False  # `vllm_kwargs`, which include speculative decoding, and `vllm_cfg.env_vars`
    paged_cache: bool = False  # continuous batching, in a KV cache that is sized at the start for `max_model_len`
    sets_precision: bool = False  # it computes in `vllm_cfg.precision`, rather than in the policy's
    fp8_kernels: bool = False  # for weights, the KV cache and sparse attention's indexer
    batch_invariant: bool = False  # on a GPU, it has kernels that the trainer can call too, for exact mode
    max_stop_strings: int | None = None
    max_temperature: float | None = None
    latent_norm_eps: float | None = None  # in latent attention, if it ignores the model's `rms_norm_eps` there
    latent_yarn_variants: bool = False  # latent attention heeds YaRN's `truncate`, and one `mscale` without the other


EMBEDDED = EngineType(
    "transformers", "nemo_rl.generation.embedded.engine:EmbeddedEngine", latent_norm_eps=1e-6, latent_yarn_variants=True
)
VLLM = EngineType(
    "vllm",
    "nemo_rl.generation.vllm.engine:VllmEngine",
    shards=True,
    has_subprocesses=True,
    takes_kwargs=True,
    paged_cache=True,
    sets_precision=True,
    fp8_kernels=True,
    batch_invariant=True,
    max_stop_strings=4,
    max_temperature=2,
)
ENGINE_TYPES = {engine.backend: engine for engine in (VLLM, EMBEDDED)}
