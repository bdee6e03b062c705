"""What a refit brings one engine worker, and what the worker holds meanwhile. A run asks vLLM's layers instead."""

import math
from collections import Counter
from collections.abc import Iterable

from nemo_rl.config import Config
from nemo_rl.models.architecture import GroupedAttention
from nemo_rl.models.fp8 import scale_shape
from nemo_rl.models.lora import is_factor
from nemo_rl.models.model import Model
from nemo_rl.models.table import Role, Weight
from nemo_rl.models.targets import has_interleaved_experts
from nemo_rl.planning.engine_weights import engine_quantisation, sent_bytes

_VOCABULARY_MULTIPLE = 64  # vLLM pads to it


def received_bytes(config: Config, model: Model, weights: Iterable[Weight]) -> float:
    """The bytes of these outline entries or LoRA factors, as a mean over an engine's pipeline stages."""
    stages, layers = config.policy.generation.vllm_cfg.pipeline_parallel_size, range(model.architecture.num_layers)
    sizes = _sizes(config, model, weights)
    return sum(size / (stages if w.layer in layers and not is_factor(w.name) else 1) for w, size in sizes.items())


def bucket_bytes(config: Config, weights: Iterable[Weight]) -> float:
    """A refit's buffer, which holds two buckets or the largest tensor."""
    largest = config.policy.engine_item_bytes * max(weight.size for weight in weights)
    return max(2 * config.policy.generation.refit_bucket_mb * 2**20, largest)


def largest_bucket(config: Config, model: Model) -> float:
    """Half of the buffer, or a worker's largest shard, which has a bucket to itself."""
    served = [weight for weight in model.served_outline if weight.role is not Role.CARRIED]
    shards = (size for weight, size in _sizes(config, model, served).items() if weight.expert is None)
    return max(bucket_bytes(config, served) / 2, *shards)


def layerwise_bytes(config: Config, model: Model) -> float:
    """The most that vLLM adds to its weights and the bucket in the first refit, if it has an adapter.

    vLLM keeps copies of a bucket's tensors until their module is whole, and then builds that module anew.
    """
    served = [weight for weight in model.served_outline if weight.role is not Role.CARRIED]
    units: Counter[str] = Counter()
    sizes = _sizes(config, model, served)
    for weight, size in sizes.items():
        units[weight.unit] += size
    # A padded vocabulary never counts as whole, so its copies stay to the end.
    padded = sum(size for weight, size in sizes.items() if weight.layer is None and _is_padded(model))
    generation = config.policy.generation
    is_repacked = engine_quantisation(generation, model) and not generation.in_fp8  # Marlin transposes, and reorders
    return min(largest_bucket(config, model), units.total()) + (4 if is_repacked else 2) * max(units.values()) + padded


def _sizes(config: Config, model: Model, weights: Iterable[Weight]) -> dict[Weight, int]:
    """The bytes of each weight on a worker that has its layer."""
    owners, whole = config.policy.generation.vllm_cfg.expert_parallel_size, sent_bytes(config.policy, model)
    is_gpt_oss, held = (
        has_interleaved_experts(model.served_outline),
        engine_quantisation(config.policy.generation, model),
    )

    def shard(weight: Weight) -> int:
        """Every worker gets all of a matrix's FP8 scales."""
        scales = 4 * math.prod(scale_shape(weight.shape)) if held and held.form == "fp8" and held.covers(weight) else 0
        return scales + (whole(weight) - scales) // (1 if is_gpt_oss else engine_shards(config, model, weight))

    return {w: shard(w) * (1 if w.expert is None else model.copies(w) // owners) for w in weights}


def engine_shards(config: Config, model: Model, weight: Weight) -> int:
    vllm, attention = config.policy.generation.vllm_cfg, model.architecture.attention
    tensor, owners = vllm.tensor_parallel_size, vllm.expert_parallel_size
    is_draft = weight.layer == model.architecture.num_layers
    if weight.split is None or len(weight.shape) < 2 or is_factor(weight.name) or is_draft:
        return 1
    if weight.layer is None:
        return 1 if _is_padded(model) else tensor
    if weight.expert is not None:
        return tensor if owners == 1 else 1
    if weight.parameter.startswith("mlp."):
        return 1 if owners > tensor else tensor  # data-parallel engines divide the tokens there instead
    if isinstance(attention, GroupedAttention) and weight.module.endswith((".k_proj", ".v_proj")):
        return min(tensor, attention.kv_heads)
    return 1 if ".linear_attn." in weight.name else tensor


def _is_padded(model: Model) -> bool:
    return model.architecture.vocab_size % _VOCABULARY_MULTIPLE != 0
