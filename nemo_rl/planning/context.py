"""How each layer crosses the context ranks, and the rules for it."""

import math
from collections.abc import Iterator
from typing import Literal

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.models.architecture import Architecture

CpComm = Literal["all_gather", "a2a", "p2p"]
CP_COMM = "policy.megatron_cfg.cp_comm_type"
_CONTEXT, _TENSOR = "policy.megatron_cfg.context_parallel_size", "policy.megatron_cfg.tensor_model_parallel_size"


def cp_comm_in(config: MegatronConfig, model: Architecture, layer: int) -> CpComm:
    """What a layer's attention does for `cp_comm_type`. `context_advice` warns where that is something else."""
    asked = _asked_in(config, layer)
    if config.context_parallel_size == 1 or model.indexer or asked in ("all_gather", "allgather"):
        return "all_gather"
    sharing = config.tensor_model_parallel_size * config.context_parallel_size
    return "p2p" if asked == "p2p" or model.attention.heads % sharing else "a2a"


def context_problems(config: MegatronConfig, model: Architecture) -> Iterator[Problem]:
    tensor, context = config.tensor_model_parallel_size, config.context_parallel_size
    if isinstance(listed := config.cp_comm_type, tuple) and len(listed) != model.num_layers:
        cause = f"The list has {len(listed)} entries, and the model has {model.num_layers} layers."
        yield Problem(CP_COMM, cause, "Give one for each layer, or one value for all.", fixes=({CP_COMM: None},))
    shape = model.linear_attention
    if shape and shape.layers and shape.value_heads % tensor == 0 and (heads := shape.value_heads // tensor) % context:
        cause = f"Context ranks share out a recurrent layer's heads, and a tensor rank has {heads} of them."
        valid = math.gcd(heads, context)
        yield Problem(_CONTEXT, cause, f"Use a divisor of {heads}, such as {valid}.", (_TENSOR,), ({_CONTEXT: valid},))


def context_advice(config: MegatronConfig, model: Architecture) -> Iterator[Problem]:
    if config.context_parallel_size == 1:
        return
    pairs = {(_asked_in(config, layer), cp_comm_in(config, model, layer)) for layer in range(model.num_layers)}
    sharing = f"TP {config.tensor_model_parallel_size} x CP {config.context_parallel_size}"
    for asked, used in sorted(pairs):
        if asked in (used, "allgather"):
            continue
        if used == "all_gather":
            cause = "Sparse attention may select any key, so it gathers the latents."
        elif used == "p2p":
            cause = f"{sharing} does not divide the model's {model.attention.heads} heads, so the keys go round a ring."
        else:
            cause = "There is no hierarchy of context ranks, so all of them trade tokens for heads."
        yield Problem(CP_COMM, f"{cause} The results are the same.", f"Write {used} in place of {asked}.", (_CONTEXT,))


def _asked_in(config: MegatronConfig, layer: int) -> str:
    """An MTP layer follows the last layer."""
    asked = config.cp_comm_type or "all_gather"
    return asked if isinstance(asked, str) else asked[min(layer, len(asked) - 1)]
