"""FSDP in the plan: what it cannot be combined with, and which rank keeps each parameter whole."""

import heapq
from collections.abc import Iterator, Sequence

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.megatron import FSDP, MegatronConfig
from nemo_rl.models.architecture import Architecture

_PREFIX = "policy.megatron_cfg."


def fsdp_problems(config: MegatronConfig, model: Architecture | None) -> Iterator[Problem]:
    data_parallel = config.distributed_data_parallel_config
    if not data_parallel.use_custom_fsdp:
        return
    if model and (model.experts or model.indexer):
        cause = "Refused: FSDP is for dense models. Expert parallelism shards a model's experts."
        yield Problem(FSDP, cause, "Set it to false.", fixes=({FSDP: False},))
    for is_set, name, reason in (
        (config.pipeline_model_parallel_size > 1, "pipeline_model_parallel_size", "pipeline stages"),
        (config.peft.enabled, "peft.enabled", "LoRA"),
        (config.fp8_cfg.enabled, "fp8_cfg.enabled", "FP8 training"),
        (config.mtp_num_layers, "mtp_num_layers", "a trained MTP layer"),
        (config.optimizer.votes, "optimizer.optimizer", "a majority vote"),
        (not config.optimizer.use_distributed_optimizer, "optimizer.use_distributed_optimizer", "unsharded state"),
        (
            data_parallel.reduce_scatter_with_fp32_accumulation,
            "distributed_data_parallel_config.reduce_scatter_with_fp32_accumulation",
            "stochastically rounded gradients",
        ),
    ):
        if is_set:
            cause, remedy = (
                f"Refused: FSDP with {reason} is not implemented.",
                f"Set it to false, or change {_PREFIX}{name}.",
            )
            yield Problem(FSDP, cause, remedy, (_PREFIX + name,), ({FSDP: False},))


def rows_of(rows: int, replica: int, replicas: int) -> range:
    """The rows of a parameter that torch gives to a replica."""
    each = -(-rows // replicas)
    return range(rows)[each * replica : each * (replica + 1)]


def keepers(sizes: Sequence[int], replicas: int) -> list[int]:
    """For each parameter, the replica that keeps it whole for refits and saves. The largest goes to the emptiest."""
    loads, chosen = [(0, replica) for replica in range(replicas)], [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, chosen[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], chosen[index]))
    return chosen
