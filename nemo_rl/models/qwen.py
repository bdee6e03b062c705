"""Dense Qwen2.5 and Qwen3."""

from nemo_rl.models.architecture import Architecture
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.llama import read_grouped_decoder


def qwen2(config: HfConfig, engine: str) -> Architecture:
    config.require(use_sliding_window=False)
    config.per_layer("layer_types", ["full_attention"], lambda layer: "full_attention")
    return read_grouped_decoder(config, qkv_bias=True)


def qwen3(config: HfConfig, engine: str) -> Architecture:
    config.require(use_sliding_window=False, attention_bias=False)
    config.per_layer("layer_types", ["full_attention"], lambda layer: "full_attention")
    return read_grouped_decoder(config, head_dim=128, qk_norm=True)
