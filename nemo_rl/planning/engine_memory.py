"""The memory of an engine's fullest GPU, its KV cache, and the bytes that a refit brings it."""

import math
from dataclasses import dataclass

from nemo_rl.config import Config
from nemo_rl.models.architecture import Architecture, GroupedAttention
from nemo_rl.models.model import Model
from nemo_rl.models.table import Role, Weight
from nemo_rl.planning.engines import engine_layout
from nemo_rl.planning.fp8 import fp8_modules
from nemo_rl.planning.hardware import GIB, Gpu
from nemo_rl.planning.plan import devices_of
from nemo_rl.planning.refit_sizes import layerwise_bytes, received_bytes

PREFILL_TOKENS = 4096  # of the embedded engine, padding included: transformers' attention is quadratic in memory
_VLLM_WORKSPACE = 3 * GIB  # a guess: vLLM measures its own at start-up
_FEWEST_SEQUENCES, _MOST_SEQUENCES, _BATCHED_TOKENS = 128, 1024, 8192  # validation may ask for more than a step does
_BLOCK_TOKENS, _STATES_A_SEQUENCE = 128, 4  # what vLLM may round a sequence up by; and its copies of a recurrent state


@dataclass(frozen=True)
class VllmLimits:
    sequences: int
    batched_tokens: int
    cache_bytes: int | None  # None: vLLM fills its share of the GPU, and measures what is free to do so
    share_of_gpu: float


@dataclass(frozen=True)
class EngineMemory:
    parts: dict[str, float]
    cache_tokens: int  # of one engine
    bucket: float
    refit_bytes: float  # that each worker receives
    loading: float  # what it holds besides, while the first refit comes in
    limits: VllmLimits | None


def engine_memory(config: Config, model: Model, gpu: Gpu) -> EngineMemory:
    policy, generation = config.policy, config.policy.generation
    vllm, item = generation.vllm_cfg, 4 if policy.engine_precision == "float32" else 2
    tensor, expert, stages = vllm.tensor_parallel_size, vllm.expert_parallel_size, vllm.pipeline_parallel_size

    served = model.served_outline + (model.outline[model.architecture.num_layers] if generation.speculation else [])
    served = [weight for weight in served if weight.role is not Role.CARRIED]
    in_fp8 = fp8_modules(generation, model) if generation.backend == "vllm" else ()  # the embedded one only rounds
    factors, merged = [], served
    if lora := model.lora:
        factors, merged = lora.factors(w for w in served if not lora.merges(w)), list(filter(lora.merges, served))

    def share(weight: Weight) -> float:
        is_owned = weight.expert is not None and expert > 1
        # Engines in lockstep divide an MLP's rows among their tensor ranks, each of which has its whole weights.
        is_whole = weight.split is None or (1 < tensor < expert and ".mlp." in weight.name)
        return model.copies(weight) / (expert if is_owned else 1 if is_whole else tensor) / stages

    weights = sum(w.size * share(w) * (1 if w.module in in_fp8 else item) for w in served + factors)
    bucket = max(generation.refit_bucket_mb * 2**20, item * max(weight.size for weight in served))

    length = policy.max_total_sequence_length
    if generation.backend == "vllm":
        per_token = _compressed_cache(model.architecture, tensor, item if vllm.kv_cache_dtype == "auto" else 1) / stages
        workspace = float(_VLLM_WORKSPACE)
        limits, cache = _vllm_limits(config, model.architecture, gpu, per_token, weights + workspace)
    else:
        limits = None
        per_token, attention = _expanded_cache(model.architecture, item), model.architecture.attention
        prompts = max(1, PREFILL_TOKENS // max(1, length - generation.max_new_tokens))  # that it decodes together
        cache = per_token * length * min(policy.generation_batch_size, prompts * config.grpo.num_generations_per_prompt)
        workspace = float(item * max(length, PREFILL_TOKENS) * length * attention.heads)
    parts = {"engine weights": weights, "KV cache": cache, "engine work": workspace}
    first, later = (received_bytes(config, model, own) for own in (served, factors + merged))
    return EngineMemory(
        parts, int(cache // per_token), min(bucket, first), later, layerwise_bytes(config, model), limits
    )


def _vllm_limits(
    config: Config, model: Architecture, gpu: Gpu, per_token: float, taken: float
) -> tuple[VllmLimits, float]:
    """And the cache's size. A cache that no step can fill would only push the policy off the GPU."""
    generation, ranks_per_gpu = config.policy.generation, config.cluster.ranks_per_gpu
    vllm, asked = generation.vllm_cfg, _asked_of_an_engine(config)
    given = {name: own for name, own in (generation.vllm_kwargs or {}).items() if isinstance(own, int)}
    sequences = min(
        max(asked, _FEWEST_SEQUENCES), _MOST_SEQUENCES, given.get("max_num_batched_tokens", _BATCHED_TOKENS)
    )
    sequences = given.get("max_num_seqs", sequences)
    longest_prefill = 0 if given.get("enable_chunked_prefill", True) else vllm.max_model_len
    tokens = given.get("max_num_batched_tokens", max(_BATCHED_TOKENS, sequences, longest_prefill))

    # A draft has a layer's cache too, and the stages' layers may differ in number.
    uneven = 1 + (bool(generation.speculation) + vllm.pipeline_parallel_size) / model.num_layers
    each = uneven * per_token * (vllm.max_model_len + _BLOCK_TOKENS) + _STATES_A_SEQUENCE * _recurrent_state(model)
    room = max(0, vllm.gpu_memory_utilization * gpu.memory / ranks_per_gpu - taken)
    cache = given.get("kv_cache_memory_bytes") or min(room, each * max(asked, sequences))
    if given.get("enable_extensible_kv_cache") or (cache == room and ranks_per_gpu == 1):
        return VllmLimits(sequences, tokens, None, vllm.gpu_memory_utilization), room
    # Told a size, vLLM only asks that its share be free as it starts.
    return VllmLimits(sequences, tokens, max(1, int(cache)), min(1, (taken + cache) / gpu.memory)), cache


def _asked_of_an_engine(config: Config) -> int:
    """The sequences that training keeps in flight there. A group stays on one engine."""
    layout = engine_layout(config.policy.generation, devices_of(config)[1])
    groups = config.grpo.prompts_per_round * (config.asynchrony.max_age + 1)
    return math.ceil(groups / max(1, layout.replicas * layout.lockstep)) * config.grpo.num_generations_per_prompt


def _recurrent_state(model: Architecture) -> float:
    """Bytes for a sequence, at most."""
    own = model.delta_net
    return 4 * len(own.layers) * own.value_heads * own.key_dim * own.value_dim if own else 0


def _compressed_cache(model: Architecture, tensor: int, item: int) -> float:
    """Bytes for a token on one GPU. Every tensor rank has the whole latent, and the indexer's key in FP8."""
    shape = model.attention
    if isinstance(shape, GroupedAttention):
        attending = sum(not model.delta_net_in(layer) for layer in range(model.num_layers))
        return max(1, attending) * item * 2 * max(1, shape.kv_heads // tensor) * shape.head_dim
    indexed = sum(layer < model.num_layers for layer in shape.indexer.layers) if shape.indexer else 0
    index = indexed * (shape.indexer.head_dim + 4) if shape.indexer else 0
    return model.num_layers * item * shape.key_value_width + index


def _expanded_cache(model: Architecture, item: int) -> float:
    """transformers keeps each head's key and value."""
    shape = model.attention
    if isinstance(shape, GroupedAttention):
        return _compressed_cache(model, 1, item)
    return model.num_layers * item * shape.heads * (shape.nope_dim + shape.rope_dim + shape.value_dim)
