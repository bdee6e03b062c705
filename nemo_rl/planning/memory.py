"""The memory that a run needs: on the fullest GPU of each stage in each phase, and on each node's host.

These estimates assume that the policy and the engine offload all they can. `offload.py` adds back what may stay.
"""

from dataclasses import dataclass
from functools import partial
from itertools import batched

from nemo_rl.config import Config
from nemo_rl.config.schema.generation import EngineOffload
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.planning.activations import Pass
from nemo_rl.planning.delta_memory import PREVIOUS_WEIGHTS, copies_by_rank, uses_deltas
from nemo_rl.planning.engine_memory import EngineMemory, engine_memory
from nemo_rl.planning.episodes import micro_batch_tokens
from nemo_rl.planning.fp8_training import training_modules
from nemo_rl.planning.hardware import GIB, Gpu
from nemo_rl.planning.interleaving import in_flight
from nemo_rl.planning.parameters import Stage
from nemo_rl.planning.plan import Plan, policy_ranks_per_node
from nemo_rl.planning.products import product_workspace
from nemo_rl.planning.replay_memory import REPLAYED, replay_bytes_on_a_node
from nemo_rl.planning.vllm_limits import capture_buffer

Parts = dict[str, float]  # bytes

STREAMED_AT_ONCE = 1 << 25  # elements of an offloaded optimizer's moments
UPDATED_AT_ONCE = 1 << 23  # elements, by any rule but plain AdamW
ORTHOGONALISED_AT_ONCE = 1 << 26  # elements of a batch of Muon's matrices, unless one alone has more
REDUCED_AT_ONCE = 1 << 25  # elements of gradients that travel as bfloat16 or as signs
# What torch does not count as tensors: a process's CUDA context, a communicator's buffers, and its imports on the host.
CONTEXT, COMMUNICATOR, _PROCESS = 0.8 * GIB, 0.4 * GIB, 1.5 * GIB
FRAGMENTATION = 0.05  # of the tensors


@dataclass(frozen=True)
class RankMemory:
    phases: dict[str, Parts]
    host: Parts

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())


@dataclass(frozen=True)
class Offload:
    """What the policy gives up while the engines generate, and what they give up while it trains."""

    optimizer: float = 0  # this share of its state
    weights: bool = False
    engine: EngineOffload | None = None  # None: it has devices of its own

    @property
    def moves_policy(self) -> bool:
        return self.optimizer > 0 or self.weights

    @property
    def policy_frees_memory(self) -> bool:
        """Whether the policy gives up anything, if only the memory that it has freed."""
        return self.moves_policy or self.engine in ("cache", "everything")

    def summary(self) -> str:
        state = "its optimizer state" if self.optimizer == 1 else f"{self.optimizer:.0%} of its optimizer state"
        of_policy = f"moves {'its weights and ' * self.weights}{state} to the host" if self.moves_policy else "stays"
        of_engine = {"cache": "drops its cache", "everything": "sleeps"}.get(self.engine or "", "stays")
        return f"the policy {of_policy} while an engine generates, and the engine {of_engine} while the policy trains"


FULL_OFFLOAD = Offload(1, True, "everything")


@dataclass(frozen=True)
class Memory:
    stages: list[RankMemory]
    engine: EngineMemory
    engine_rank: RankMemory | None  # when it has GPUs of its own
    node: Parts  # the fullest host
    offload: Offload = FULL_OFFLOAD

    @property
    def peak(self) -> float:
        return max(rank.peak for rank in [*self.stages, *filter(None, [self.engine_rank])])


def estimate_memory(config: Config, plan: Plan, gpu: Gpu) -> Memory:
    engine = engine_memory(config, plan.model, gpu)
    stages = [estimate_stage(config, plan, stage, engine) for stage in range(len(plan.policy.stages))]
    phases = {"generation": engine.parts | {"buffers": engine.bucket, "overhead": CONTEXT}}
    phases["refit"] = phases["generation"] | {"buffers": engine.bucket * (1 + uses_deltas(config)) + engine.loading}
    engine_rank = None if plan.colocated or config.offline else RankMemory(phases, {"processes": 2 * _PROCESS})

    per_stage = plan.policy.ranks // len(stages)
    per_node = policy_ranks_per_node(config, plan)
    nodes = []
    for first in range(0, plan.policy.ranks, per_node):
        hosts = [stages[rank // per_stage].host for rank in range(first, min(first + per_node, plan.policy.ranks))]
        nodes.append({part: sum(host[part] for host in hosts) for part in hosts[0]})
    if uses_deltas(config):
        nodes = _with_previous_weights(nodes, config, plan, engine.refit_bytes)
    fullest = max(nodes, key=lambda node: sum(node.values()))
    return Memory(stages, engine, engine_rank, fullest | {REPLAYED: replay_bytes_on_a_node(config, plan, engine)})


def _with_previous_weights(nodes: list[Parts], config: Config, plan: Plan, of_a_worker: float) -> list[Parts]:
    """The policy's nodes with their senders' copies, and an engines' node with its workers'."""
    senders = [sum(own) for own in batched(copies_by_rank(plan), policy_ranks_per_node(config, plan))]
    workers = min(plan.engines.ranks, config.cluster.ranks_per_node or plan.engines.ranks)
    if config.cluster.num_nodes == 1:
        return [nodes[0] | {PREVIOUS_WEIGHTS: (senders[0] + workers) * of_a_worker}]
    nodes = [node | {PREVIOUS_WEIGHTS: copies * of_a_worker} for node, copies in zip(nodes, senders, strict=True)]
    return [*nodes, {"processes": workers * 2 * _PROCESS, PREVIOUS_WEIGHTS: workers * of_a_worker}]


def estimate_stage(config: Config, plan: Plan, index: int, engine: EngineMemory) -> RankMemory:
    policy, layout, item = config.policy, plan.policy, config.policy.item_bytes
    megatron, generation = policy.megatron_cfg, policy.generation
    stage = Stage.of(plan.model, megatron, layout, index)
    ranks = layout.ranks // len(layout.stages)
    optimized, moments = map(max, zip(*(stage.optimized(rank) for rank in {0, ranks // 2, ranks - 1}), strict=True))

    weights = stage.weight_bytes(item)
    trained_item = 4 if plan.model.lora else item
    masters, offloaded = 4 * optimized * (trained_item < 4), megatron.optimizer.optimizer_offload_fraction
    state = masters + moments
    in_fp32 = trained_item == 4 or megatron.distributed_data_parallel_config.grad_reduce_in_fp32
    gradients = stage.trained * (4 if in_fp32 else item)
    saved = 4 * stage.trained if plan.model.lora else weights * optimized / stage.trained
    reference, gathered = stage.trained * item, 0
    if layout.fsdp:  # the passes read the master weights, so those stay
        weights, saved = 4 * optimized + item * stage.kept_whole, item * stage.kept_whole + masters
        state, masters, reference = moments, 0, 4 * optimized
        layer, outside = stage.gathered
        gathered = item * (3 * layer + 2 * outside)  # a unit is gathered into a buffer, and copied out of it
        gradients = 4 * optimized + (item + 4) * outside + (item + 2 * 4) * layer  # a buffer is filled as one travels

    filters = generation.top_p < 1 or generation.top_k is not None
    in_fp8 = training_modules(policy, plan.model) if plan.on_gpus else frozenset()
    copies = product_workspace(plan.model, stage, item, in_fp8) + gathered
    pass_of = partial(Pass, plan.model.architecture, policy, layout, index, filters=filters, in_fp8=in_fp8)
    tokens, count = micro_batch_tokens(config, plan, training=True)
    activations, on_host = pass_of(tokens).with_gradients(in_flight(layout.chunks, len(layout.stages), index, count))
    updating = offloaded * masters + 4 * optimized * (not in_fp32) + _workspace(megatron, stage, optimized)
    scoring = pass_of(micro_batch_tokens(config, plan, training=False)[0]).without_gradients()

    axes = sum(size > 1 for size in (layout.tensor, layout.context, layout.data, layout.expert, len(layout.stages)))
    overhead = CONTEXT * (1 + plan.colocated) + COMMUNICATOR * axes
    held = {"weights": weights, "optimizer": state * (1 - offloaded)}
    beside = engine.parts if plan.colocated else {}
    phases = {
        "generation": dict(beside),
        "log-probabilities": held | {"activations": scoring + copies},
        # The update comes after the last backward pass, so the two never add up.
        "training": held | {"gradients": gradients, "activations": max(activations + copies, updating)},
        "refit": {"weights": weights} | {part: size for part, size in beside.items() if part != "KV cache"},
        "save": held | {"optimizer": held["optimizer"] + offloaded * masters},
    }
    keeps_reference = config.keeps_reference and not plan.model.lora
    saves_in_background = config.checkpointing.enabled and megatron.checkpoint.async_save
    host = {
        "offloaded optimizer": state * offloaded,
        "reference weights": reference * keeps_reference,
        "offloaded activations": on_host,
        "copy for a save": (saved + state) * saves_in_background,
        "processes": _PROCESS * (1 + plan.colocated * (1 + generation.engine.has_subprocesses)),
    }
    if not plan.on_gpus:
        host["tensors"] = sum(phases["training"].values()) + engine.bucket + engine.parts["engine weights"]
    if not config.checkpointing.enabled:
        del phases["save"]
    for phase, parts in phases.items():
        slack = FRAGMENTATION * sum(parts.values()) * (phase != "generation")
        parts |= {"buffers": engine.bucket, "overhead": overhead + slack}
        if plan.colocated and phase not in ("generation", "refit"):
            parts["buffers"] += capture_buffer(config, plan.model.architecture)
    phases["refit"]["buffers"] += engine.loading * plan.colocated
    phases["refit"]["buffers"] += (engine.bucket + engine.gathered) * (layout.ranks > 1)  # a round's messages
    phases["refit"]["buffers"] += 2 * engine.bucket * uses_deltas(config)  # a message, and its chunks
    if config.offline:
        del phases["generation"], phases["refit"]
    return RankMemory(phases, host)


def _workspace(config: MegatronConfig, stage: Stage, optimized: int) -> float:
    """The most that an update holds in temporary tensors. Its parts run one after another."""
    optimizer, ranks = config.optimizer, stage.layout.ranks // len(stage.layout.stages)
    recodes = optimizer.votes or config.distributed_data_parallel_config.reduce_scatter_with_fp32_accumulation
    reducing = 20 * min(stage.trained, REDUCED_AT_ONCE) * recodes
    if optimizer.is_plain_adamw:
        return max(reducing, 3 * 8 * STREAMED_AT_ONCE * optimizer.optimizer_cpu_offload)  # three chunks of two moments
    orthogonalising = 0
    if optimizer.optimizer == "muon":
        largest = max((parameter.largest_matrix for parameter in stage.parameters if parameter.trained), default=0)
        batch = max(largest, min(optimized, ORTHOGONALISED_AT_ONCE))
        # A batch's copies and products; or the batch, and what goes to and comes from the ranks that share matrices.
        travelling = min(batch * (3 if stage.shards_optimizer else ranks), max(batch, optimized))
        orthogonalising = 4 * max(6 * batch, batch + 2 * travelling)
    return max(reducing, orthogonalising, (48 + 16 * optimizer.optimizer_cpu_offload) * min(optimized, UPDATED_AT_ONCE))
