"""OLMo-2: norms after each block, and over all of a token's query or key heads at once."""

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.llama import read_grouped_attention


def olmo2(config: HfConfig, engine: EngineType) -> Architecture:
    config.require(attention_bias=False)
    attention = read_grouped_attention(config, qk_norm=True, norms_span_heads=True)
    return read_decoder(config, 1e-5, norms="output", **attention)
