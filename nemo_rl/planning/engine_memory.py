"""The memory of an engine's fullest GPU, its KV cache, and the bytes that a refit brings it."""

from dataclasses import dataclass

from nemo_rl.config import Config
from nemo_rl.models.architecture import Architecture, GroupedAttention
from nemo_rl.models.model import Model
from nemo_rl.models.table import Role, Weight
from nemo_rl.planning.drafts import eagle_bytes
from nemo_rl.planning.engine_weights import held_bytes
from nemo_rl.planning.hardware import Gpu
from nemo_rl.planning.refit_sizes import bucket_bytes, largest_bucket, layerwise_bytes, received_bytes
from nemo_rl.planning.vllm_limits import VllmLimits, vllm_limits, vllm_workspace

PREFILL_TOKENS = 4096  # at once in the embedded engine, with padding: transformers' attention is quadratic in memory


@dataclass(frozen=True)
class EngineMemory:
    parts: dict[str, float]
    cache_tokens: int  # of one engine
    bucket: float
    refit_bytes: float  # that each worker receives
    loading: float  # the further bytes that it holds while the first refit comes in
    limits: VllmLimits | None
    gathered: float = 0  # the most that its sender gets from the other policy ranks in a round


def engine_memory(config: Config, model: Model, gpu: Gpu) -> EngineMemory:
    if config.offline:
        return EngineMemory(dict.fromkeys(["engine weights", "KV cache"], 0), 0, 0, 0, 0, None)
    policy, generation = config.policy, config.policy.generation
    vllm, item = generation.vllm_cfg, policy.engine_item_bytes
    tensor, expert, stages = vllm.tensor_parallel_size, vllm.expert_parallel_size, vllm.pipeline_parallel_size

    served = model.served_outline + (model.outline[model.architecture.num_layers] if generation.drafts_with_mtp else [])
    served = [weight for weight in served if weight.role is not Role.CARRIED]
    factors, merged = [], served
    if lora := model.lora:
        factors, merged = lora.factors(w for w in served if not lora.merges(w)), list(filter(lora.merges, served))

    def share(weight: Weight) -> float:
        is_owned = weight.expert is not None and expert > 1
        # Data-parallel engines divide an MLP's tokens among their tensor ranks, so each rank has its whole weights.
        is_whole = weight.split is None or (1 < tensor < expert and weight.parameter.startswith("mlp."))
        return model.copies(weight) / (expert if is_owned else 1 if is_whole else tensor) / stages

    size = held_bytes(policy, model)
    weights = sum(size(w) * share(w) for w in served) + sum(item * w.size * share(w) for w in factors)
    draft_weights, draft_cache = eagle_bytes(policy)
    weights += draft_weights
    bucket = bucket_bytes(config, served)

    length = policy.max_total_sequence_length
    if generation.engine.paged_cache:
        per_token = _compressed_cache(model.architecture, tensor, 1 if generation.has_fp8_cache else item) / stages
        per_token += draft_cache
        workspace = vllm_workspace(config, model)
        limits, cache = vllm_limits(config, model.architecture, gpu, per_token, weights + workspace)
        loading = layerwise_bytes(config, model) if model.lora else 0
    else:
        limits, loading = None, 0
        per_token, attention = _expanded_cache(model.architecture, item), model.architecture.attention
        prompts = max(1, PREFILL_TOKENS // max(1, length - generation.max_new_tokens))  # that it decodes together
        cache = (
            per_token * length * min(policy.generation_batch_size, prompts * config.online.num_generations_per_prompt)
        )
        workspace = float(item * max(length, PREFILL_TOKENS) * length * attention.heads)
    parts = {"engine weights": weights, "KV cache": cache, "engine work": workspace}
    first, later = received_bytes(config, model, served), received_bytes(config, model, factors + merged)
    gathered = min(largest_bucket(config, model), first)
    return EngineMemory(parts, int(cache // per_token), min(bucket, first), later, loading, limits, gathered)


def _compressed_cache(model: Architecture, tensor: int, item: int) -> float:
    """Bytes for a token on one GPU. Every tensor rank has the whole latent, and the indexer's key in FP8."""
    shape, layers = model.attention, max(1, len(model.softmax_layers))
    if isinstance(shape, GroupedAttention):
        return layers * item * 2 * max(1, shape.kv_heads // tensor) * shape.head_dim
    indexer = shape.indexer
    index = sum(layer < model.num_layers for layer in indexer.layers) * (indexer.head_dim + 4) if indexer else 0
    return layers * item * shape.key_value_width + index / (indexer.pool if indexer else 1)


def _expanded_cache(model: Architecture, item: int) -> float:
    """transformers keeps each head's key and value."""
    shape = model.attention
    if isinstance(shape, GroupedAttention):
        return _compressed_cache(model, 1, item)
    return max(1, len(model.softmax_layers)) * item * shape.heads * (shape.nope_dim + shape.rope_dim + shape.value_dim)
