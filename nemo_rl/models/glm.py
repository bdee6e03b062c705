"""GLM-4.5 to 4.7 have grouped attention and 4.7-Flash latent attention. GLM-5, 5.1 and 5.2 make that sparse."""

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.deepseek import mtp_layers, read_indexer, read_latent_decoder, read_sigmoid_experts
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.llama import read_grouped_attention


def glm45(config: HfConfig, engine: EngineType) -> Architecture:
    qkv_bias, qk_norm = (config.fixed(name, bool(config.get(name))) for name in ("attention_bias", "use_qk_norm"))
    attention = read_grouped_attention(config, rotary_fraction=0.5, qkv_bias=qkv_bias, qk_norm=qk_norm)
    experts = read_sigmoid_experts(config, default_scale=1)
    return read_decoder(config, 1e-5, experts=experts, mtp_layers=mtp_layers(config), **attention)


def glm47_flash(config: HfConfig, engine: EngineType) -> Architecture:
    return read_latent_decoder(config, engine, read_sigmoid_experts(config, default_scale=1.8), None, 1e-5)


def glm5(config: HfConfig, engine: EngineType) -> Architecture:
    config.require(indexer_rope_interleave=True)
    config.fixed("indexer_rope_interleave", True)
    kinds = config.per_layer("indexer_types", ["full", "shared"], lambda layer: indexer_type(config, layer))
    if kinds[0] != "full":
        raise config.error("indexer_types", "the first layer has no earlier index to share.")
    indexer = read_indexer(config, kinds, interleaved=True)
    return read_latent_decoder(config, engine, read_sigmoid_experts(config, default_scale=2.5), indexer, 1e-5)


def indexer_type(config: HfConfig, layer: int) -> str:
    if pattern := config.get("index_topk_pattern"):
        return {"F": "full", "S": "shared"}.get(pattern[layer], pattern[layer]) if layer < len(pattern) else "missing"
    distance = max(layer - config.size("index_skip_topk_offset", 2, least=0) + 1, 0)
    return "shared" if distance % config.size("index_topk_freq", 1) else "full"
