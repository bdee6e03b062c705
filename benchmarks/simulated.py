"""What a recipe's ranks and vLLM workers would hold, from its layout alone, and the traffic of their refit's plan."""

from collections.abc import Sequence

import numpy as np

from nemo_rl.config import Config
from nemo_rl.models.table import EMBEDDING, Weight
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.refit_sizes import bucket_bytes, engine_shards
from nemo_rl.planning.timing.refit import RefitTraffic
from nemo_rl.refit.plan import WHOLE, Destination, ShardIndex, choose_senders, find_holders
from nemo_rl.refit.routing import make_refit_plan
from nemo_rl.refit.table import Inventory


def policy_parts(plan: Plan, weights: Sequence[Weight]) -> list[dict[str, ShardIndex]]:
    layout, experts = plan.policy, plan.model.architecture.experts
    per_stage, by_rank = layout.ranks // len(layout.stages), [{} for _ in range(layout.ranks)]
    stage_of = {layer: stage for stage, layers in enumerate(layout.stages) for layer in layers}
    dense, of_experts = (
        [ShardIndex(n, count) for n in range(count)] for count in (layout.tensor, layout.expert_tensor)
    )
    for weight in weights:
        stage = stage_of.get(weight.layer, 0 if weight.name == EMBEDDING else len(layout.stages) - 1)
        ranks, parts = range(per_stage), dense
        if weight.expert is not None:
            first, parts = weight.expert * layout.expert // experts.count * len(of_experts), of_experts
            ranks = [at + n for at in range(first, per_stage, layout.expert * len(parts)) for n in range(len(parts))]
        for rank in ranks:
            by_rank[stage * per_stage + rank][weight.name] = WHOLE if weight.split is None else parts[rank % len(parts)]
    return by_rank


def engine_workers(config: Config, plan: Plan) -> list[Destination]:
    """Worker n is on GPU n. The engines have no pipeline stages."""
    model, vllm, workers = plan.model, config.policy.generation.vllm_cfg, []
    counts = {w.module: count for w in model.served_outline if (count := engine_shards(config, model, w)) > 1}
    for rank in range(plan.engines.ranks):
        experts, position = None, rank % vllm.tensor_parallel_size
        if (owners := vllm.expert_parallel_size) > 1:
            each = model.architecture.experts.count // owners
            experts = frozenset(range(rank % owners * each, (rank % owners + 1) * each))
        shards = {count: ShardIndex(position * count // vllm.tensor_parallel_size, count) for count in counts.values()}
        workers.append(Destination(f"worker {rank}", f"GPU {rank}", experts, {m: shards[n] for m, n in counts.items()}))
    return workers


def planned_traffic(config: Config, plan: Plan) -> RefitTraffic:
    weights, ranks, workers = plan.model.weights, plan.policy.ranks, engine_workers(config, plan)
    inventory = Inventory(weights, find_holders(policy_parts(plan, weights)), workers, ranks, "bfloat16")
    senders = choose_senders(workers, [f"GPU {rank}" for rank in range(ranks)], plan.colocated)
    refit = make_refit_plan(inventory, senders, int(bucket_bytes(config, weights)), plan.colocated)
    pieces = np.diff(inventory.table.first_piece)
    piece_bytes = np.repeat(inventory.tensor_bytes // pieces, pieces)
    sent, gathered, forwarded = np.zeros((3, refit.rounds, ranks))
    for rank, own in enumerate(refit.by_rank):
        rounds, gatherers, numbers = own.outgoing
        np.add.at(sent, (rounds, rank), piece_bytes[numbers])
        np.add.at(gathered, (rounds, gatherers), piece_bytes[numbers])
        for route in () if plan.colocated else own.routes:
            forwarded[route.delivery.rounds, rank] = np.multiply(route.delivery.packing.sizes, len(route.readers))
    routes = [route for own in refit.by_rank for route in own.routes]
    received = max(sum(route.delivery.packing.sizes) for route in routes)
    on_links = float(np.maximum(sent, gathered).max(1).sum()), float(forwarded.max(1).sum())
    return RefitTraffic(refit.rounds, *on_links, received, max(len(route.sources) for route in routes))
