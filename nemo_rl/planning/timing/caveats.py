"""The parts of a predicted step that rest on no measurement, and those that it leaves out."""

from collections.abc import Iterator

from nemo_rl.config import Config
from nemo_rl.planning.hardware import Gpu
from nemo_rl.planning.plan import Plan

_LARGEST_MEASURED = 4e9  # parameters


def extrapolated(config: Config, plan: Plan, gpu: Gpu) -> Iterator[str]:
    if plan.devices > 1:
        yield "all communication between GPUs"
    if not config.offline:
        yield "the refit"
    if gpu.name not in ("H100", "H200"):
        yield f"the {gpu.name}'s rates"
    if plan.model.parameters > _LARGEST_MEASURED and not config.offline:
        yield "decoding with a model of this size"
    if not config.offline and config.policy.generation.vllm_cfg.enforce_eager:
        yield "decoding without CUDA graphs"
    if config.policy.item_bytes == 4:
        yield "float32"


def left_out(config: Config, plan: Plan) -> Iterator[str]:
    generation, megatron = config.policy.generation, config.policy.megatron_cfg
    yield from ["validation", "checkpoints"]
    if not config.offline:
        yield from ["rewards", "the wait for the longest response"]
        yield from [] if generation.engine.paged_cache else ["generation with the embedded engine"]
        yield from ["the time between turns"] if config.max_turns > 1 or config.agents else []
        yield from ["the gain from drafts"] if generation.speculation else []
        yield from ["exact mode's cost"] if generation.exact else []
    yield from ["uneven routing"] if plan.policy.expert > 1 else []
    yield from ["recurrences"] if plan.model.architecture.linear_attention else []
    yield from ["Muon's orthogonalisation"] if "muon" in megatron.optimizer.optimizer else []
    yield from ["offloading activations"] if megatron.fine_grained_activation_offloading else []
    yield from ["ranks that share a GPU"] if config.cluster.ranks_per_gpu > 1 else []
