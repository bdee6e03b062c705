"""A tiny model of the same family and layer pattern."""

import json
from copy import deepcopy
from itertools import groupby
from pathlib import Path
from typing import Any

from nemo_rl.checking.rehearsal.changes import CONTEXT, Miniature
from nemo_rl.config.problems import refuse
from nemo_rl.models.architecture import Architecture, GroupedAttention, Yarn
from nemo_rl.models.families import MODEL_FAMILY, NESTED
from nemo_rl.models.model import Model

# Each size is applied where the config has the key. Few index heads would make ties, which engines break differently.
_SIZES = {
    "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16, "q_lora_rank": 32,
    "kv_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "qk_head_dim": 16, "v_head_dim": 16,
    "moe_intermediate_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 2, "index_n_heads": 32,
    "index_head_dim": 16, "index_topk": 16, "num_experts": 8, "num_local_experts": 8, "sliding_window": 16,
    "shared_expert_intermediate_size": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_heads": 4, "linear_head_dim": 16,
    "index_kpool": 4, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16,
    "moe_shared_expert_intermediate_size": 32, "moe_latent_size": 32, "query_pre_attn_scalar": 16,
}  # fmt: skip
# vLLM's GPU kernels exist only for real heads, latents and index_topk, which therefore stay. FP8 blocks divide these.
_SIZES_ON_GPUS = {
    "hidden_size": 1024, "intermediate_size": 1024, "q_lora_rank": 512, "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256, "n_routed_experts": 16, "num_experts": 16, "num_local_experts": 16,
    "num_experts_per_tok": 4, "moe_shared_expert_intermediate_size": 256, "moe_latent_size": 256,
}  # fmt: skip
_NOT_KEPT = ("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset", "rotary_dim", NESTED)


def write_config(miniature: Miniature, model: Model, vocabulary: int, ends: list[int], folder: Path) -> str:
    """Returns a description of the tiny model, for the report."""
    config = tiny_config(model, vocabulary, [token for token in ends if token < vocabulary], miniature.on_gpus)
    config["max_position_embeddings"] = max(model.architecture.context, CONTEXT)
    if model.architecture.context < CONTEXT and isinstance(model.architecture.rope.scaling, Yarn):
        rope = config["rope_parameters"] = deepcopy(config["rope_parameters"])
        rope.get("full_attention", rope)["original_max_position_embeddings"] = CONTEXT
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    layers = ", ".join(map(str, kept_layers(model.architecture)))
    return f"a random {config['model_type']} of width {config['hidden_size']}, with layers like {layers}"


def tiny_config(model: Model, vocab_size: int, end_tokens: list[int], on_gpus: bool = False) -> dict[str, Any]:
    if missing := [name for name in ("hidden_size", "num_hidden_layers", "vocab_size") if name not in model.hf_config]:
        cause = f"A rehearsal shrinks a model by the usual keys of config.json, and this one has no {missing[0]}."
        raise refuse(MODEL_FAMILY, cause, "Train a small config of your own, with policy.random_init.")
    real, layers = model.architecture, kept_layers(model.architecture)
    sizes = _SIZES_ON_GPUS if on_gpus else _SIZES
    config: dict[str, Any] = {
        name: value and sizes.get(name, value) for name, value in model.hf_config.items() if name not in _NOT_KEPT
    }
    for name in ("layer_types", "mlp_layer_types", "indexer_types", "layers_block_type"):
        if config.get(name):
            config[name] = [config[name][layer] for layer in layers]
    if real.experts and real.experts.groups > 1:
        config |= {"n_group": 4, "topk_group": 2}
    if real.experts and "first_k_dense_replace" in config:
        config["first_k_dense_replace"] = sum(layer not in real.experts.layers for layer in layers)
    is_grouped = config.get("num_key_value_heads", real.attention.heads) < real.attention.heads
    if on_gpus and isinstance(real.attention, GroupedAttention):
        config |= {"num_attention_heads": 8, "hidden_size": 8 * real.attention.head_dim}
    return config | {
        "num_hidden_layers": len(layers),
        "num_key_value_heads": 2 if is_grouped else config["num_attention_heads"],
        "vocab_size": vocab_size,
        "eos_token_id": end_tokens,
        "bos_token_id": None,
        "pad_token_id": None,
        # At 0.02, a random recurrent layer magnifies bfloat16's rounding beyond what the guard allows.
        "initializer_range": (0.007 if real.linear_attention else 0.02) if on_gpus else 0.1,
    }


def kept_layers(model: Architecture) -> list[int]:
    """Up to two of each run of like layers, until every change from one kind to another has been seen."""

    def kind(layer: int) -> tuple[bool, ...]:
        is_indexed = model.indexer and layer in model.indexer.layers
        features = model.experts_in(layer), is_indexed, model.linear_attention_in(layer), model.window_in(layer)
        return (*map(bool, features), model.has_attention(layer))

    runs = [list(run) for _, run in groupby(range(model.num_layers), kind)]
    changes = [(kind(run[0] - 1) if run[0] else None, kind(run[0])) for run in runs]
    needed = max(map(changes.index, changes)) + 1
    return [layer for run in runs[:needed] for layer in run[:2]]
