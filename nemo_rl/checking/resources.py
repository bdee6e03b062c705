"""A run's needs against what there is: GPU memory, host memory, KV cache and disk. A shortfall is only a warning."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from nemo_rl.checking.paths import nearest_existing
from nemo_rl.checkpointing.store import CheckpointStore
from nemo_rl.config import Config
from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.distillation import DISTILLATION
from nemo_rl.models.table import Role
from nemo_rl.planning.critic_memory import CRITIC_TRAINING
from nemo_rl.planning.engine_weights import sent_bytes
from nemo_rl.planning.hardware import GIB, Gpu
from nemo_rl.planning.memory import Memory
from nemo_rl.planning.offload import plan_memory
from nemo_rl.planning.parameters import is_matrix
from nemo_rl.planning.plan import Plan

_SUGGEST = "`nemo-rl check --suggest` lists layouts that fit."
_TOO_FULL = {
    "generation": ("policy.generation", _SUGGEST),
    CRITIC_TRAINING: ("value.megatron_cfg", "Divide the critic among more ranks, or recompute its activations."),
    "teacher's pass": (f"{DISTILLATION}.default_teacher_cfg", "Divide the teacher among more ranks."),
}


@dataclass(frozen=True)
class Disk:
    checkpoint: int  # bytes
    at_once: int  # the checkpoints that are kept, and one being written
    present: int
    free: int


@dataclass(frozen=True)
class Resources:
    gpu: Gpu
    host_memory: float  # of a node
    memory: Memory
    disk: Disk | None
    model_bytes: int  # as a refit sends it

    @classmethod
    def of(cls, config: Config, plan: Plan, gpu: Gpu, host_memory: float | None = None) -> "Resources":
        if host_memory is None and not plan.on_gpus:
            host_memory = psutil.virtual_memory().total
        model, sent = plan.model, sent_bytes(config.policy, plan.model)
        return cls(
            gpu,
            host_memory or gpu.host_memory * config.cluster.gpus_per_node,
            plan_memory(config, plan, gpu),
            _disk(config, plan) if config.checkpointing.enabled else None,
            sum(sent(w) * model.copies(w) for w in model.served_outline if w.role is not Role.CARRIED),
        )

    def memory_warnings(self, config: Config, plan: Plan) -> Iterator[Problem]:
        memory, gpu = self.memory, self.gpu
        ranks = {f"stage {index}": rank for index, rank in enumerate(memory.stages)}
        ranks |= {"an engine": memory.engine_rank} if memory.engine_rank else {}
        needs = ((sum(r.phases[phase].values()), name, phase) for name, r in ranks.items() for phase in r.phases)
        need, name, phase = max(needs)
        need *= config.cluster.ranks_per_gpu
        if plan.on_gpus and need > gpu.memory:
            cause = f"A GPU of {name} needs about {size(need)} for {phase}, and the {gpu.name} has {size(gpu.memory)}."
            key, remedy = _chosen_crowding(config) or _TOO_FULL.get(phase, ("policy.megatron_cfg", _SUGGEST))
            yield Problem(key, cause, remedy)
        if (need := sum(memory.node.values())) > self.host_memory:
            cause = f"A node needs about {size(need)} of host memory, and is taken to have {size(self.host_memory)}."
            remedy = "Offload less, turn off policy.megatron_cfg.checkpoint.async_save, or add nodes."
            yield Problem("cluster", cause, remedy)
        generation = config.policy.generation
        is_too_small = memory.engine.cache_tokens < generation.vllm_cfg.max_model_len
        if plan.on_gpus and generation.engine.paged_cache and is_too_small:
            cause = (
                f"On the {gpu.name}, {size(memory.engine.parts['engine weights'])} of weights leave a cache of about "
                f"{memory.engine.cache_tokens:,} tokens. vLLM does not start unless one sequence fits."
            )
            is_given = generation.engine_kwargs.get("kv_cache_memory_bytes")
            key = "vllm_kwargs.kv_cache_memory_bytes" if is_given else "vllm_cfg.gpu_memory_utilization"
            yield Problem(f"policy.generation.{key}", cause, f"Raise it. {_SUGGEST}")

    def disk_warnings(self) -> Iterator[Problem]:
        if (disk := self.disk) and disk.checkpoint * (disk.at_once - disk.present) > disk.free:
            cause = (
                f"{disk.at_once} checkpoints of {decimal_size(disk.checkpoint)} will exist at once, and this "
                f"machine has {decimal_size(disk.free)} free there."
            )
            remedy = "Use a larger disk, or lower checkpointing.keep_top_k."
            yield Problem("checkpointing.checkpoint_dir", cause, remedy)


def _chosen_crowding(config: Config) -> tuple[str, str] | None:
    """The key with which the recipe itself keeps more on a GPU than the plan would, and the remedy."""
    colocated, key = config.policy.generation.colocated, "policy.generation.colocated"
    if config.cluster.ranks_per_gpu > 1:
        return "cluster.ranks_per_gpu", "Lower it."
    if colocated.enabled and colocated.offload_engine in ("nothing", "cache"):
        return f"{key}.offload_engine", f"Remove it, so that the engine makes room. {_SUGGEST}"
    if colocated.enabled and colocated.offload_policy is False:
        return f"{key}.offload_policy", f"Remove it, so that the policy makes room. {_SUGGEST}"
    return None


def size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB"


def decimal_size(count: float) -> str:
    power = min(5, int(math.log10(max(count, 1))) // 3)
    return f"{count / 1000**power:.3g} {' kMGTP'[power].strip()}B"


def checkpoint_bytes(config: Config, plan: Plan) -> int:
    policy, model, total = config.policy, plan.model, 0
    optimizer, with_state = policy.megatron_cfg.optimizer, config.checkpointing.save_optimizer
    if model.lora:
        return model.adapter_parameters * (4 + optimizer.moment_bytes(is_matrix=True) * with_state)
    is_critic = config.ppo and model.architecture.score_head
    held = model.architecture.num_layers + policy.megatron_cfg.mtp_num_layers
    for layer, weights in model.outline.items():
        is_held = layer is None or layer < held
        if is_held or not (policy.random_init or model.cut_short or is_critic):  # an MTP layer is carried along
            for weight in (w for w in weights if w.role is not Role.CARRIED):
                trained = is_held and weight.is_trained(policy.megatron_cfg.freeze_moe_router)
                state = (optimizer.moment_bytes(is_matrix(weight)) + 4 * (policy.item_bytes < 4)) * with_state
                each = (4 if weight.float32 else policy.item_bytes) + state * trained
                total += each * weight.size * model.copies(weight)
    return total


def _disk(config: Config, plan: Plan) -> Disk:
    settings, store = config.checkpointing, CheckpointStore(config.checkpointing)
    saves = math.ceil(config.loop.max_num_steps / settings.save_period)
    # The latest is kept beside the best, and nothing is pruned before the next is whole.
    kept = settings.keep_top_k + (settings.metric_name is not None) + 1 if settings.keep_top_k else saves
    free = shutil.disk_usage(nearest_existing(store.root)).free
    each = checkpoint_bytes(config, plan) + (checkpoint_bytes(*plan.of_critic(config)) if plan.critic else 0)
    return Disk(each, min(saves, kept), len(store.newest_first()), free)
