"""gpt-oss: attention with sinks and, in every other layer, a window; experts with biases and a clamped gate."""

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Architecture, ClampedGate, Experts
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.llama import read_grouped_attention


def gpt_oss(config: HfConfig, engine: EngineType) -> Architecture:
    config.require(attention_bias=True, swiglu_limit=7, swiglu_alpha=1.702)  # vLLM reads neither number
    config.values.pop("experts_per_token", None)  # a second name for num_experts_per_tok
    windowed = config.layers_of("layer_types", ["sliding_attention", "full_attention"], lambda layer: layer % 2 == 0)
    window = config.size("sliding_window")
    attention = read_grouped_attention(
        config, head_dim=64, qkv_bias=True, output_bias=True, sinks=True, window=window, windowed_layers=windowed
    )
    rope = config.values["rope_parameters"]
    if rope["rope_type"] != "yarn" or rope.keys() & {"mscale", "mscale_all_dim"}:
        raise config.lacks("rope_scaling", "vLLM's gpt-oss always has YaRN, and no mscale.")
    per_token, size = config.size("num_experts_per_tok"), config.size("intermediate_size")
    count, gate = config.size("num_local_experts", least=max(per_token, 2)), ClampedGate(limit=7, sharpness=1.702)
    experts = Experts(count, per_token, size, config.all_layers, softmax=True, clamped=gate)
    return read_decoder(config, 1e-5, experts=experts, **attention)
