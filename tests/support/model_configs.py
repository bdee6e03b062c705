"""Configs of the models that NeMo-RL's recipes name. Those that ../shared lacks are checked by their parameters."""

import json

from nemo_rl.models.published import PUBLISHED

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def _dense(kind, *sizes, **others):
    vocabulary, context = {"llama": (128_256, 131_072), "qwen2": (152_064, 32_768), "qwen3": (151_936, 40_960)}[kind]
    return (
        {"model_type": kind, "vocab_size": vocabulary, "max_position_embeddings": context}
        | dict(zip(_SIZES, sizes, strict=True))
        | others
    )


BY_HEART = {
    "meta-llama/Llama-3.1-8B-Instruct": (8_030_261_248, _dense("llama", 32, 4096, 14_336, 32, 8)),
    "meta-llama/Llama-3.2-1B-Instruct": (
        1_235_814_400,
        _dense("llama", 16, 2048, 8192, 32, 8, tie_word_embeddings=True),
    ),
    "Qwen/Qwen2.5-7B-Instruct": (7_615_616_512, _dense("qwen2", 28, 3584, 18_944, 28, 4)),
    "Qwen/Qwen2.5-Math-1.5B-Instruct": (
        1_543_714_304,
        PUBLISHED["Qwen/Qwen2.5-1.5B"] | {"max_position_embeddings": 4096},
    ),
    "Qwen/Qwen3-8B-Base": (8_190_735_360, _dense("qwen3", 36, 4096, 12_288, 32, 8, max_position_embeddings=32_768)),
    "Qwen/Qwen3-32B": (32_762_123_264, _dense("qwen3", 64, 5120, 25_600, 64, 8)),
    "Qwen/Qwen3-235B-A22B": (
        235_093_634_560,
        PUBLISHED["Qwen/Qwen3-30B-A3B"]
        | {"num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64, "moe_intermediate_size": 1536},
    ),
    "Qwen/Qwen3.5-9B-Base": (8_953_803_264, PUBLISHED["Qwen/Qwen3.5-9B"]),
    "Qwen/Qwen3.5-397B-A17B": (
        396_346_350_336,
        PUBLISHED["Qwen/Qwen3.5-35B-A3B"]
        | {"num_hidden_layers": 60, "hidden_size": 4096, "num_attention_heads": 32, "linear_num_value_heads": 64}
        | {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 1024}
        | {"shared_expert_intermediate_size": 1024},
    ),
}


BY_HEART |= {
    "meta-llama/Llama-3.1-8B": BY_HEART["meta-llama/Llama-3.1-8B-Instruct"],
    "meta-llama/Llama-3.2-1B": BY_HEART["meta-llama/Llama-3.2-1B-Instruct"],
    "meta-llama/Llama-3.1-70B": (70_553_706_496, _dense("llama", 80, 8192, 28_672, 64, 8)),
    "Qwen/Qwen2.5-Math-7B": (7_615_616_512, _dense("qwen2", 28, 3584, 18_944, 28, 4, max_position_embeddings=4096)),
}


def config_file(name, shared_data, folder):
    """None if it is not known. NeMo-RL's DeepSeek-V3 recipes have a sentence in place of a name."""
    name = "deepseek-ai/DeepSeek-V3" if name.startswith("Follow instructions") else name
    if (real := shared_data / "model_configs" / f"{name.replace('/', '--')}.json").exists():
        return real
    if not (config := BY_HEART[name][1] if name in BY_HEART else PUBLISHED.get(name)):
        return None
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"
