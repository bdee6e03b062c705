"""Model families, one file each, and the weight table. The names here are public, for `policy.model_family`."""

from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.deepseek import read_sigmoid_experts
from nemo_rl.models.hf_config import HfConfig, read_decoder
from nemo_rl.models.llama import read_grouped_attention
from nemo_rl.models.qwen import read_softmax_experts

__all__ = [
    "Architecture",
    "EngineType",
    "HfConfig",
    "read_decoder",
    "read_grouped_attention",
    "read_sigmoid_experts",
    "read_softmax_experts",
]
