"""A refit's time. Its parts are added, though a run overlaps them. Nothing has run on several GPUs."""

import math
from dataclasses import dataclass

from nemo_rl.config import Config
from nemo_rl.models.table import Role
from nemo_rl.planning.delta_memory import copies_by_rank
from nemo_rl.planning.engine_memory import EngineMemory
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.refit_sizes import engine_shards
from nemo_rl.planning.timing.rates import LINKS, Rates

UNEVEN = 1.5  # the busiest link of a round over the mean, fitted to the plans of benchmarks/scale.py
# Assumed.
CALLS, CALLS_EACH = 10e-3, 0.5e-3  # a refit's calls and the driver's comparison, and their share for each rank
ROUND, ROUND_EACH = 0.5e-3, 4e-6  # a round's signals and waits, and its all-to-all's for each rank
PIECE = 30e-6  # the hosts' seconds for one piece, on both sides


@dataclass(frozen=True)
class RefitTraffic:
    """A round lasts as long as its busiest rank needs, so bytes are those ranks', summed over the rounds."""

    rounds: int
    gathered: float  # between the policy's ranks, in the fuller direction
    forwarded: float  # from a sender to its workers, unless they are colocated
    received: float  # by the fullest worker
    pieces: float  # of the fullest worker

    def seconds(self, plan: Plan, rates: Rates) -> float:
        def on_links(moved: float, devices: int) -> float:
            return moved / (LINKS * (rates.gpu.link if devices <= rates.gpus_per_node else rates.gpu.network))

        ranks = plan.policy.ranks
        # Three checksums read the bytes. Filling and loading a bucket each copy them, and so does unpacking a message.
        in_memory = rates.of_memory((7 + 2 * (ranks > 1)) * self.received)
        waits = CALLS + CALLS_EACH * plan.devices + self.rounds * (ROUND + ROUND_EACH * ranks) + PIECE * self.pieces
        return on_links(self.gathered, ranks) + on_links(self.forwarded, plan.devices) + in_memory + waits


def refit_traffic(config: Config, plan: Plan, engine: EngineMemory) -> RefitTraffic:
    """What a refit after the first moves. A delta refit is counted as a full one."""
    ranks, workers, received = plan.policy.ranks, plan.engines.ranks, engine.refit_bytes
    layouts = 1 if plan.colocated else max(copies_by_rank(plan))  # that a sender gathers for
    gathered = layouts * received * (1 - 1 / ranks) * UNEVEN
    forwarded = 0 if plan.colocated else math.ceil(workers / ranks) * received
    rounds = layouts * math.ceil(received / (engine.bucket / 2))
    return RefitTraffic(rounds, gathered, forwarded, received, _pieces(config, plan))


def refit_seconds(config: Config, plan: Plan, engine: EngineMemory, rates: Rates) -> float:
    """The transfer with its checksums, without the probe."""
    return refit_traffic(config, plan, engine).seconds(plan, rates)


def _pieces(config: Config, plan: Plan) -> float:
    model, layout, vllm = plan.model, plan.policy, config.policy.generation.vllm_cfg
    weights, total = [weight for weight in model.served_outline if weight.role is not Role.CARRIED], 0.0
    for weight in model.lora.factors(weights) if model.lora else weights:
        parts = 1 if weight.split is None else layout.tensor if weight.expert is None else layout.expert_tensor
        copies = model.copies(weight) / (1 if weight.expert is None else vllm.expert_parallel_size)
        shards = engine_shards(config, model, weight)
        total += copies * math.lcm(parts, shards) / shards
    return total / vllm.pipeline_parallel_size
