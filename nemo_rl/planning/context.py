"""How each layer's attention crosses the context ranks."""

from typing import Literal

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.models.architecture import Architecture

CpComm = Literal["all_gather", "a2a", "p2p"]


def cp_comm_in(config: MegatronConfig, model: Architecture, layer: int) -> CpComm:
    return "all_gather"
