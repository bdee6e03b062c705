"""How the engines are laid out."""

from collections.abc import Iterator
from dataclasses import dataclass

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.generation import GenerationConfig
from nemo_rl.models.model import Model

_VLLM = "policy.generation.vllm_cfg"
_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "expert_parallel_size")
# What the product sets itself, and the key that decides it where a recipe has a say.
RESERVED_VLLM_KWARGS = {
    **{name: f"{_VLLM}.{name}" for name in (*_SIZES[:2], "gpu_memory_utilization", "max_model_len", "enforce_eager")},
    "enable_prefix_caching": f"{_VLLM}.enable_prefix_caching",
    "dtype": f"{_VLLM}.precision",
    "kv_cache_dtype": f"{_VLLM}.kv_cache_dtype",
    "logprobs_mode": f"{_VLLM}.logprobs_mode",
    "data_parallel_size": f"{_VLLM}.expert_parallel_size",
    "enable_expert_parallel": f"{_VLLM}.expert_parallel_size",
    "model": "policy.model_name",
    "hf_overrides": "policy.hf_config_overrides",
    "tokenizer": "policy.tokenizer.name",
    "seed": "grpo.seed",
    **dict.fromkeys(["load_format", "weight_transfer_config", "worker_extension_cls", "generation_config"], ""),
    **dict.fromkeys(["distributed_executor_backend", "enable_sleep_mode", "skip_tokenizer_init", "nnodes"], ""),
    **dict.fromkeys(["speculative_config", "quantization", "enable_lora", "enable_eplb"], ""),
}  # fmt: skip


@dataclass(frozen=True)
class EngineLayout:
    """A replica is `lockstep` engines that share their experts, each of `engine_ranks` devices."""

    replicas: int
    lockstep: int = 1
    engine_ranks: int = 1

    @property
    def ranks(self) -> int:
        return self.replicas * self.lockstep * self.engine_ranks


def engine_layout(generation: GenerationConfig, gpus: int) -> EngineLayout:
    lockstep = engine_ranks = 1
    if generation.backend == "vllm":
        vllm = generation.vllm_cfg
        lockstep = max(vllm.expert_parallel_size // vllm.tensor_parallel_size, 1)
        engine_ranks = vllm.tensor_parallel_size * vllm.pipeline_parallel_size
    return EngineLayout(gpus // (lockstep * engine_ranks) if gpus else generation.cpu_replicas, lockstep, engine_ranks)


def engine_problems(generation: GenerationConfig, model: Model, gpus: int, gpus_per_node: int) -> Iterator[Problem]:
    vllm, architecture = generation.vllm_cfg, model.architecture
    tensor, _, expert = (f"{_VLLM}.{name}" for name in _SIZES)
    if generation.backend != "vllm":
        for name in _SIZES:
            if getattr(vllm, name) > 1:
                yield Problem(f"{_VLLM}.{name}", "The embedded engine runs on one device.", "Set it to 1, or use vllm.")
        return
    for name in sorted(RESERVED_VLLM_KWARGS.keys() & (generation.vllm_kwargs or {}).keys()):
        remedy = f"Use {RESERVED_VLLM_KWARGS[name]}." if RESERVED_VLLM_KWARGS[name] else "Remove it."
        yield Problem(f"policy.generation.vllm_kwargs.{name}", "Refused: refits depend on this argument.", remedy)
    if architecture.indexer and not gpus:
        remedy = "Set policy.generation.backend to transformers."
        yield Problem("policy.generation.backend", "vLLM has no sparse attention on a CPU.", remedy)
    if architecture.attention.heads % vllm.tensor_parallel_size:
        yield Problem(tensor, f"It does not divide the model's {architecture.attention.heads} heads.", "Use a divisor.")
    if vllm.expert_parallel_size > 1:
        if architecture.experts is None:
            yield Problem(expert, "The model has no experts.", "Set it to 1.")
        elif architecture.experts.count % vllm.expert_parallel_size:
            yield Problem(
                expert, f"It does not divide the model's {architecture.experts.count} experts.", "Use a divisor."
            )
        elif vllm.expert_parallel_size % vllm.tensor_parallel_size:
            yield Problem(expert, f"It is not a multiple of {tensor}.", "Use 1, or a multiple.", (tensor,))
    layout = engine_layout(generation, gpus)
    if gpus % (replica := layout.lockstep * layout.engine_ranks):
        cause = f"A replica takes {replica} GPUs, which does not divide the engines' {gpus}."
        yield Problem(expert if layout.lockstep > 1 else tensor, cause, "Change the parallel sizes or the cluster.")
    elif gpus > gpus_per_node and layout.engine_ranks % gpus_per_node and gpus_per_node % layout.engine_ranks:
        cause = f"An engine of {layout.engine_ranks} GPUs would lie unevenly on nodes of {gpus_per_node}."
        yield Problem(tensor, cause, f"Use a divisor or a multiple of {gpus_per_node}.")
