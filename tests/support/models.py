"""Tiny random checkpoints, written by transformers, that look like published ones."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from nemo_rl.distributed.imports import hiding
from nemo_rl.records.replay import Replay
from nemo_rl.records.trajectory import Sample

VOCAB = 288
_BASE = {
    "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4,
    "max_position_embeddings": 512, "initializer_range": 0.1, "bos_token_id": None, "eos_token_id": 0,
}  # fmt: skip
_LATENT = _BASE | {
    "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24,
    "v_head_dim": 16, "moe_intermediate_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 2,
    "first_k_dense_replace": 1, "num_nextn_predict_layers": 1,
}  # fmt: skip
_SPARSE = _LATENT | {"model_type": "glm_moe_dsa", "index_topk": 8, "index_head_dim": 16, "index_n_heads": 32}
_LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_GROUPED, _GROUPS = _BASE | {"num_key_value_heads": 2, "head_dim": 16}, {"n_group": 4, "topk_group": 2}
_SOFTMAX = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DEEPSEEK = (
    _LATENT | _GROUPS | {"num_experts_per_tok": 3, "rope_parameters": _YARN | {"mscale": 1.3, "mscale_all_dim": 0.8}}
)
_DELTA_NET = _GROUPED | {
    "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 16, "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"], "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25, "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}  # fmt: skip
FAMILIES = {
    "llama": _BASE | {"model_type": "llama", "num_key_value_heads": 2, "rope_parameters": _LLAMA3_ROPE},
    "qwen2": _BASE | {"model_type": "qwen2", "num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": _BASE | {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 32},
    "glm5": _SPARSE,
    "glm5.2": _SPARSE | {"indexer_types": ["full", "shared", "full", "shared"]},
    "glm4.7-flash": _LATENT | {"model_type": "glm4_moe_lite"},
    "glm4.5": _GROUPED | _GROUPS | {
        "model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True, "n_routed_experts": 8,
        "num_experts_per_tok": 3, "moe_intermediate_size": 32, "num_nextn_predict_layers": 1,
    },
    "deepseek-v3": _DEEPSEEK | {"model_type": "deepseek_v3"},
    "deepseek-v3.2": _SPARSE | _DEEPSEEK | {"model_type": "deepseek_v32"},
    "moonlight": _LATENT | {
        "model_type": "deepseek_v3", "q_lora_rank": None, "n_shared_experts": 2, "n_group": 1, "topk_group": 1,
        "num_nextn_predict_layers": 0,
    },
    "qwen3-moe": _GROUPED | _SOFTMAX | {"model_type": "qwen3_moe", "norm_topk_prob": True, "rope_parameters": _YARN},
    "qwen3.5": _DELTA_NET | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3.5-moe": _DELTA_NET | _SOFTMAX | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 48},
    "olmo2": _BASE | {"model_type": "olmo2", "num_key_value_heads": 2, "pad_token_id": None},
    "gpt-oss": _GROUPED | {
        "model_type": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32,
        "sliding_window": 7, "rope_parameters": _YARN | {"truncate": False},
    },
}  # fmt: skip
_NEMOTRON = _GROUPED | {
    "model_type": "nemotron_h", "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 4, "ssm_state_size": 16,
    "chunk_size": 16,
}  # fmt: skip
# Their whole matrix of tests is in the nightly tier.
NIGHTLY_FAMILIES = {
    "qwen3-next": _DELTA_NET | _SOFTMAX | {
        "model_type": "qwen3_next", "shared_expert_intermediate_size": 48, "partial_rotary_factor": 0.25,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    },
    "minimax-m2": _GROUPED | {
        "model_type": "minimax_m2", "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32,
        "rotary_dim": 8,
    },
    "gemma3": _GROUPED | {
        "model_type": "gemma3_text", "sliding_window": 7, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24,
        "pad_token_id": None, "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "nemotron-h": _NEMOTRON | {"hybrid_override_pattern": "M-*M"},
    "nemotron3": _NEMOTRON | {
        "hybrid_override_pattern": "ME*EM-", "num_hidden_layers": 6, "n_routed_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48, "moe_latent_size": 32,
        "routed_scaling_factor": 2.5,
    },
    "glm5.3-flash": {k: v for k, v in _SPARSE.items() if k != "first_k_dense_replace"} | {
        "model_type": "glm5_next_text", "qk_rope_head_dim": 0, "index_kpool": 4, "linear_num_heads": 4,
        "linear_head_dim": 16, "swiglu_limit": 1.0, "pad_token_id": None, "mlp_layer_types": ["dense", *["sparse"] * 3],
        "layer_types": ["linear_attention", "indexed_attention"] * 2, "num_nextn_predict_layers": 0,
    },
}  # fmt: skip
EVERY_FAMILY = FAMILIES | NIGHTLY_FAMILIES
BRIDGED = {
    "mistral": _GROUPED | {"model_type": "mistral", "sliding_window": 7},
    "olmoe": _BASE | {"model_type": "olmoe", "num_experts": 8, "num_experts_per_tok": 2, "pad_token_id": None},
}
# vLLM's CPU kernels want these sizes.
FOR_VLLM = {
    "vllm-moe": FAMILIES["glm4.7-flash"]
    | {
        "hidden_size": 128,
        "intermediate_size": 128,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 32,
    }
    | {"v_head_dim": 32, "moe_intermediate_size": 64, "num_hidden_layers": 3},
    "vllm-dense": FAMILIES["qwen3"] | {"hidden_size": 128, "num_hidden_layers": 2},
}
# Every matrix holds whole FP8 blocks, on two ranks too.
FOR_VLLM["vllm-fp8"] = FOR_VLLM["vllm-moe"] | {"q_lora_rank": 128, "moe_intermediate_size": 256, "v_head_dim": 64}
FOR_VLLM["vllm-fp8"] |= {"qk_nope_head_dim": 64, "intermediate_size": 256, "initializer_range": 0.04}
FOR_VLLM["vllm-deepseek-v3"] = FOR_VLLM["vllm-moe"] | {
    k: FAMILIES["deepseek-v3"][k] for k in ("model_type", "rope_parameters", *_GROUPS)
}
for _family in ("glm4.5", "qwen3-moe", "qwen3.5-moe", "olmo2", "gpt-oss"):
    FOR_VLLM[f"vllm-{_family}"] = FAMILIES[_family] | {"hidden_size": 128, "head_dim": 32}
# vLLM does not pad this vocabulary, and two ranks share the one key-value head.
FOR_VLLM["vllm-llama"] = FAMILIES["llama"] | {"hidden_size": 128, "vocab_size": 320, "num_key_value_heads": 1}
FOR_VLLM["vllm-tied"] = FOR_VLLM["vllm-dense"] | {"vocab_size": 320, "tie_word_embeddings": True}
for _family in ("qwen3-next", "minimax-m2", "gemma3", "nemotron-h", "nemotron3"):
    FOR_VLLM[f"vllm-{_family}"] = NIGHTLY_FAMILIES[_family] | {"hidden_size": 128, "head_dim": 32}
for _family in ("qwen3.5-moe", "qwen3-next"):
    FOR_VLLM[f"vllm-{_family}"] |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


class Checkpoints:
    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, family):
        if not (self.folder / family).exists():
            write_checkpoint((EVERY_FAMILY | BRIDGED | FOR_VLLM)[family], self.folder / family)
        return self.folder / family


_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 64}
_VISION |= {"projection_intermediate_size": 16}


def _auto_class(config):
    return AutoModelForImageTextToText if config["model_type"] == "glm5_next" else AutoModelForCausalLM


@hiding(["fla"])  # transformers 5.17 would give it CPU tensors
def write_checkpoint(config, folder):
    """Norms and biases are random too, since ones and zeros hide faults."""
    torch.manual_seed(0)
    if config["model_type"] == "glm5_next_text":
        config = {"model_type": "glm5_next", "text_config": config, "vision_config": _VISION}
    model = _auto_class(config).from_config(AutoConfig.for_model(**deepcopy(config)), dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if name.endswith("gate_up_proj_bias"):
            tensor.normal_(0, 4)  # so that some values are clamped
        elif name.endswith("experts.down_proj") and config["model_type"] == "gpt_oss":
            tensor /= 20
        elif "index_kpool" in name:
            tensor.normal_(0, 0.3)
        elif tensor.dim() == 1 or "bias" in name:
            tensor.normal_(0 if "bias" in name or "A_log" in name or not tensor.any() else 1, 0.1)
    model.save_pretrained(folder, max_shard_size="300KB")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    if config.get("num_nextn_predict_layers"):
        _add_mtp_layer(folder, config["num_hidden_layers"], config["hidden_size"])


def _add_mtp_layer(folder, layer, hidden):
    """transformers writes none. Layer 2 has experts and an indexer, as an MTP layer does."""
    shapes = {k.removeprefix("model.layers.2."): v.shape for k, v in read_tensors(folder).items() if ".layers.2." in k}
    shapes |= {f"{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    shapes["eh_proj.weight"] = (hidden, 2 * hidden)
    mtp = {
        f"model.layers.{layer}.{k}": torch.randn(shape) / 10 + k.endswith("norm.weight") for k, shape in shapes.items()
    }
    save_file(mtp, folder / "model-mtp.safetensors", {"format": "pt"})
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(mtp, "model-mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def as_token_pairs(folder):
    """Layers that add little make a model of token pairs, and this MTP layer is the same model a token later."""
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor *= 1e-4
            elif "norm" in name or "eh_proj" in name:
                tensor.copy_(torch.eye(*tensor.shape) if tensor.dim() == 2 else torch.ones_like(tensor))
            elif name == "lm_head.weight":
                tensor *= 20
        save_file(tensors, file, {"format": "pt"})
    return folder


def read_tensors(folder):
    return {name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def load_reference(folder, dtype=torch.float32, **options):
    config = json.loads(Path(folder, "config.json").read_text()) if Path(folder).is_dir() else {"model_type": None}
    if config["model_type"] == "glm5_next" and "text_config" not in config:  # an export, loaded as the docs say
        options |= {"key_mapping": {r"^model\.": "model.language_model."}, "vision_config": _VISION}
    return _auto_class(config).from_pretrained(folder, dtype=dtype, **options)


def reference_logprobs(model, sample, temperature=1.0):
    """One whole sequence, with no packing and no shared prompt."""
    ids = torch.tensor(np.concatenate([sample.prompt, sample.response]), device=model.device).long()
    logits = model(ids[None], use_cache=False).logits[0, len(sample.prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(1).gather(1, ids[len(sample.prompt) :, None])[:, 0][sample.loss_mask]


def name_in_table(name):
    """Of a parameter of transformers' model."""
    renames = {".language_model.": ".", ".forget_gate.": ".", ".embeddings.": ".embed_tokens.", ".norm_f.": ".norm."}
    for theirs, ours in (renames | {".attn_hc.": ".hc_attn_", ".ffn_hc.": ".hc_ffn_"}).items():
        name = name.replace(theirs, ours)
    return name


def gradients_by_stored_name(model):
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is None:
            continue
        name = name_in_table(name)
        experts, _, kind = name.rpartition(".")
        if name.endswith("self_attn.conv1d.weight"):
            thirds = zip("qkv", parameter.grad.squeeze(1).chunk(3), strict=True)
            gradients |= {name.replace("conv1d", f"{part}_conv1d"): gradient for part, gradient in thirds}
            continue
        if not experts.endswith(".experts"):
            gradients[name] = parameter.grad.squeeze(1) if "conv1d.weight" in name else parameter.grad
            continue
        if model.config.model_type == "gpt_oss":
            ending = kind.replace("_bias", ".bias") if "bias" in kind else f"{kind}.weight"
            gradients |= {f"{experts}.{index}.{ending}": own.t() for index, own in enumerate(parameter.grad)}
            continue
        parts = kind.split("_")[:-1]
        for index, expert in enumerate(parameter.grad):
            for part, gradient in zip(parts, expert.chunk(len(parts)), strict=True):
                gradients[f"{experts}.{index}.{part}_proj.weight"] = gradient
    return gradients


def random_samples(seed, groups=4, group_size=3, longest_prompt=25, vocab=VOCAB):
    """Uneven lengths, beyond the tiny models' index_topk, with a one-token prompt and gaps among the targets."""
    rng, samples = np.random.default_rng(seed), []
    for group in range(groups):
        prompt = rng.integers(vocab, size=rng.integers(5, longest_prompt) if group else 1, dtype=np.int32)
        for _ in range(group_size):
            response = rng.integers(vocab, size=rng.integers(1, 16), dtype=np.int32)
            targets = (rng.random(len(response)) < 0.8) | (np.arange(len(response)) == 0)
            weights = rng.normal(size=targets.sum()).astype(np.float32)
            samples.append(Sample(prompt, response, targets, {"weight": weights}))
    return samples


def with_routes(samples, seed):
    """Random ones, for the tiny GLMs. A group's prompt is routed alike, but in every fifth sample."""
    rng, prompts, routed = np.random.default_rng(seed), {}, []
    for index, sample in enumerate(samples):
        routed_experts = (
            rng.random((len(sample.prompt) + len(sample.response) - 1, 3, 8)).argsort()[..., :2].astype(np.uint8)
        )
        if index % 5:
            routed_experts[: len(sample.prompt) - 1] = prompts.setdefault(id(sample.prompt), routed_experts)[
                : len(sample.prompt) - 1
            ]
        routed.append(replace(sample, replay=Replay(routed_experts)))
    return routed
