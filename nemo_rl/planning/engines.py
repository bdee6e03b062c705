"""How the engines are laid out, and the rules that their layout must keep."""

from collections.abc import Iterator
from dataclasses import dataclass

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.engines import EMBEDDED
from nemo_rl.config.schema.generation import GenerationConfig, VllmConfig
from nemo_rl.models.architecture import Architecture, GroupedAttention
from nemo_rl.models.model import Model
from nemo_rl.planning.engine_weights import quantisation_problems
from nemo_rl.planning.vllm_arguments import argument_problems, limit_problems

_VLLM = "policy.generation.vllm_cfg"
_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "expert_parallel_size")
TENSOR, PIPELINE, EXPERT = (f"{_VLLM}.{name}" for name in _SIZES)


@dataclass(frozen=True)
class EngineLayout:
    """A replica is `data_parallel_size` engines that share their experts, each on `engine_ranks` devices."""

    replicas: int
    data_parallel_size: int = 1
    engine_ranks: int = 1

    @property
    def ranks(self) -> int:
        return self.replicas * self.data_parallel_size * self.engine_ranks


def engine_layout(generation: GenerationConfig, gpus: int) -> EngineLayout:
    if not generation.engine.shards:
        return EngineLayout(gpus or generation.cpu_replicas)
    vllm = generation.vllm_cfg
    engines = max(vllm.expert_parallel_size // vllm.tensor_parallel_size, 1)
    ranks = vllm.tensor_parallel_size * vllm.pipeline_parallel_size
    return EngineLayout(gpus // (engines * ranks) if gpus else generation.cpu_replicas, engines, ranks)


def fp8_cache_of(vllm: VllmConfig, model: Architecture) -> str | None:
    """vLLM's name for a cache whose tokens have scales of their own. Its plain `fp8` would scale every value by 1."""
    if model.indexer:
        return "fp8_ds_mla"
    is_grouped = isinstance(model.attention, GroupedAttention)
    return "fp8_per_token_head" if is_grouped and vllm.kv_cache_dtype != "fp8_ds_mla" else None


def engine_problems(
    generation: GenerationConfig, model: Model | None, gpus: int, gpus_per_node: int
) -> Iterator[Problem]:
    """Without a model, only the problems that do not depend on it."""
    vllm = generation.vllm_cfg
    yield from quantisation_problems(generation, model) if model else ()
    yield from argument_problems(generation.engine_kwargs)
    yield from limit_problems(generation.engine_kwargs, vllm.max_model_len)
    if model and (indexer := model.architecture.indexer) and indexer.in_fp8 and not gpus:
        key, cause = "policy.generation.backend", "vLLM has no sparse attention on a CPU."
        yield Problem(key, cause, f"Set {key} to {EMBEDDED.backend}.", fixes=({key: EMBEDDED.backend},))
    if model and generation.has_fp8_cache and not fp8_cache_of(vllm, model.architecture):
        key, other = f"{_VLLM}.kv_cache_dtype", "auto"
        cause = "Refused: for this model vLLM has that cache only with fixed scales, which no refit calibrates."
        if isinstance(model.architecture.attention, GroupedAttention):
            cause, other = "It is the cache of sparse attention, which the model lacks.", "fp8"
        yield Problem(key, cause, f"Set it to {other}.", fixes=({key: other},))
    if not generation.engine.shards:
        for name in (name for name in _SIZES if getattr(vllm, name) > 1):
            yield Problem(f"{_VLLM}.{name}", "The embedded engine runs on one device.", "Set it to 1, or use vllm.")
        return

    yield from _size_problems(vllm, model.architecture) if model else ()
    layout = engine_layout(generation, gpus)
    if vllm.expert_parallel_size > 1 and vllm.expert_parallel_size % vllm.tensor_parallel_size:
        yield Problem(EXPERT, f"It is not a multiple of {TENSOR}.", "Use 1, or a multiple.", (TENSOR,))
    elif gpus % (replica := layout.data_parallel_size * layout.engine_ranks):
        cause = f"A replica takes {replica} GPUs, which does not divide the engines' {gpus}."
        key, remedy = EXPERT if layout.data_parallel_size > 1 else TENSOR, "Change the parallel sizes or the cluster."
        yield Problem(key, cause, remedy, (TENSOR, PIPELINE, "cluster.num_nodes", "cluster.gpus_per_node"))
    elif gpus > gpus_per_node and layout.engine_ranks % gpus_per_node and gpus_per_node % layout.engine_ranks:
        cause = f"An engine of {layout.engine_ranks} GPUs would lie unevenly on nodes of {gpus_per_node}."
        yield Problem(TENSOR, cause, f"Use a divisor or a multiple of {gpus_per_node}.", (PIPELINE,))


def _size_problems(vllm: VllmConfig, model: Architecture) -> Iterator[Problem]:
    tensor, attention, experts = vllm.tensor_parallel_size, model.attention, model.experts
    sizes = {"heads": attention.heads, "MLP units": model.mlp_size}
    if isinstance(attention, GroupedAttention) and tensor % attention.kv_heads:  # with fewer, vLLM repeats them
        sizes["key-value heads"] = attention.kv_heads
    if recurrent := model.linear_attention:
        sizes[f"key heads in {recurrent.name}"] = recurrent.key_heads
    if experts:
        sizes["shared expert's units"] = experts.shared_size
    if experts and vllm.expert_parallel_size == 1:
        sizes["units of an expert"] = experts.size
    if uneven := [f"{size} {name}" for name, size in sizes.items() if size % tensor]:
        yield Problem(TENSOR, f"It does not divide the model's {' or '.join(uneven)}.", "Use a divisor.")
    if vllm.pipeline_parallel_size > model.num_layers:
        yield Problem(PIPELINE, f"The model has only {model.num_layers} layers.", "Lower it.")
    if vllm.expert_parallel_size > 1 and not experts:
        yield Problem(EXPERT, "The model has no experts.", "Set it to 1.")
    elif experts and experts.count % vllm.expert_parallel_size:
        yield Problem(EXPERT, f"It does not divide the model's {experts.count} experts.", "Use a divisor.")
