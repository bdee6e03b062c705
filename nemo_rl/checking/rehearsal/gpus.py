"""A miniature on this machine's GPUs: where its ranks go, and a table of what that exercises."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.errors import UserError
from nemo_rl.planning import engines
from nemo_rl.planning.hardware import gpu_here
from nemo_rl.planning.plan import Plan

Launch = tuple[Config, Plan]


def gpus_at_hand(plan: Plan) -> list[str]:
    """This machine's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    if not plan.on_gpus:
        raise refuse("cluster.gpus_per_node", "This recipe runs on CPU ranks.", "Rehearse it without --device cuda.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(128))))
    if not (gpus := list(filter(gpu_here, filter(None, map(str.strip, visible.split(",")))))):
        raise UserError("--device cuda: this machine shows no NVIDIA GPU.\n  Run it on a GPU node, or leave it out.")
    return gpus


def engine_keys(config: Config) -> dict[str, int]:
    """The engines' layout with each axis that the recipe uses at 2, data parallelism included."""
    vllm = config.policy.generation.vllm_cfg
    tensor = min(2, vllm.tensor_parallel_size)
    data_parallel_size = min(2, vllm.expert_parallel_size // vllm.tensor_parallel_size)
    expert = tensor * data_parallel_size if vllm.expert_parallel_size > 1 else 1
    return {engines.TENSOR: tensor, engines.EXPERT: expert, engines.PIPELINE: min(2, vllm.pipeline_parallel_size)}


def cluster_keys(miniature: Config, ranks: int, gpus: int) -> dict[str, Any]:
    """A cluster for at least `ranks` policy ranks and any replica, which share GPUs only if there are too few."""
    generation = miniature.policy.generation
    layout = engines.engine_layout(generation, 0)
    replica = 0 if miniature.offline else layout.data_parallel_size * layout.engine_ranks
    devices = max(ranks, replica) if generation.colocated.enabled else ranks + replica
    used = devices if devices <= gpus else max(n for n in (1, 2, 4, 8) if n <= gpus and devices % n == 0)
    return {
        "cluster.cpu_ranks": 1,
        "cluster.gpus_per_node": used,
        "cluster.ranks_per_gpu": devices // used,
        "policy.generation.colocated.resources": {} if generation.colocated.enabled else {"gpus_per_node": replica},
    }


def exercised(real: Launch, launches: Sequence[Launch]) -> str:
    rehearsed = [dict(_parts(*launch)) for launch in launches]
    rows = [("Exercised", "The recipe", "The rehearsal")]
    for part, theirs in _parts(*real):
        ours = dict.fromkeys(parts.get(part, "no") for parts in rehearsed)
        rows.append((part, theirs, ", then ".join(ours)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _parts(config: Config, plan: Plan) -> Iterator[tuple[str, str]]:
    cluster, policy, generation = config.cluster, config.policy, config.policy.generation
    megatron, vllm, indexer = policy.megatron_cfg, generation.vllm_cfg, plan.model.architecture.indexer
    shared = f" for {plan.devices} ranks" * (cluster.ranks_per_gpu > 1)
    yield "GPUs", f"{cluster.num_nodes * cluster.gpus_per_node}{shared}"
    yield "Policy", plan.policy.summary()
    if plan.devices > 1:
        links = "the network" if cluster.num_nodes > 1 else "the GPUs' links"
        yield "NCCL", "over sockets" if shared else f"over {links}"
    yield "Precision", policy.precision + ", FP8 weights in the engine" * generation.in_fp8
    yield from [("Frozen base", plan.model.quantisation.form)] if plan.model.quantisation else ()
    yield "Kernels", "Triton" + "".join(f", plain {name}" for name in megatron.reference_kernels)
    if generation.engine.shards:
        axes = {"TP": vllm.tensor_parallel_size, "PP": vllm.pipeline_parallel_size, "EP": vllm.expert_parallel_size}
        layout = " x ".join(f"{name} {size}" for name, size in axes.items() if size > 1) or "one rank"
        layout += ", data-parallel" * (plan.engines.data_parallel_size > 1)
        yield "vLLM", layout + ", CUDA graphs" * (not vllm.enforce_eager)
    if not config.offline:
        yield "Refits", ("CUDA IPC" if plan.colocated else "NCCL") + ", in flight" * config.asynchrony.in_flight
    features = {
        "Sparse attention": indexer and policy.max_total_sequence_length > indexer.top_k,
        "LoRA": plan.model.lora,
        "Routing replay": policy.router_replay.enabled,
        "Indexer replay": policy.indexer_replay.enabled,
        "Sampling replay": "kept_sets" in policy.replay_kinds and not config.offline,
        "Exact mode": generation.exact,
        "FP8 training": megatron.fp8_cfg.enabled,
        "FP8 cache": generation.has_fp8_cache,
        "MTP training": megatron.mtp_num_layers,
        "MTP drafts": generation.drafts_with_mtp,
        "Recompute": megatron.activation_checkpointing,
        "Optimizer offload": megatron.optimizer.optimizer_cpu_offload,
        "DeepEP": megatron.moe_enable_deepep,
        "Teachers": plan.teachers,
        "Asynchronous rollouts": config.asynchrony.max_age,
    }
    yield from ((name, "yes") for name, is_used in features.items() if is_used)
