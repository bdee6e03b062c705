"""The text model of Gemma 3: norms on both sides of each block, GeGLU, and windowed layers with a RoPE of their own."""

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Activation, Architecture
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.llama import read_heads
from nemo_rl.models.rope import read_rope_of_layers

# A multimodal config lists only what differs from these.
_DEFAULTS = {
    "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
    "sliding_window": 4096, "query_pre_attn_scalar": 256, "tie_word_embeddings": True,
}  # fmt: skip
_KINDS = ["sliding_attention", "full_attention"]


def gemma3(config: HfConfig, engine: EngineType) -> Architecture:
    config.defaults(**_DEFAULTS)
    config.require(hidden_activation="gelu_pytorch_tanh", attention_bias=False, use_bidirectional_attention=False)
    config.require(final_logit_softcapping=None, attn_logit_softcapping=None, is_causal=True)
    period, head_dim = config.size("sliding_window_pattern", 6), config.size("head_dim")
    rope = read_rope_of_layers(
        config, head_dim, _KINDS[1], {name: name for name in ("rope_theta", "rope_scaling")}, 1e6
    )
    attention = read_heads(
        config,
        qk_norm=True,
        window=config.size("sliding_window"),
        windowed_layers=config.layers_of("layer_types", _KINDS, lambda layer: (layer + 1) % period > 0),
        windowed_rope=read_rope_of_layers(config, head_dim, _KINDS[0], {"rope_theta": "rope_local_base_freq"}, 1e4),
        softmax_factor=(head_dim / config.number("query_pre_attn_scalar", 256)) ** 0.5,
    )
    return read_decoder(
        config,
        1e-6,
        attention=attention,
        rope=rope,
        activation=Activation("geglu"),
        embedding_scale=config.size("hidden_size") ** 0.5,
        norms="both",
        centred_norms=True,
    )
