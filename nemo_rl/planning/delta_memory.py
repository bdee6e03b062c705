"""The host memory of a delta refit, whose senders and engine workers each keep the last refit's weights."""

from nemo_rl.config import Config
from nemo_rl.planning.plan import Plan

PREVIOUS_WEIGHTS = "weights for delta refits"


def uses_deltas(config: Config) -> bool:
    return config.policy.generation.delta_refit.enabled and not config.offline


def copies_by_rank(plan: Plan) -> list[int]:
    """How many workers' shards each policy rank keeps. The same worker of two replicas counts once."""
    ranks, workers = plan.policy.ranks, plan.engines.ranks
    stride, per_replica = max(1, ranks // workers), workers // plan.engines.replicas
    served: list[set[int]] = [set() for _ in range(ranks)]
    for worker in range(workers):
        served[worker * stride % ranks].add(worker % per_replica)  # as a refit chooses its senders
    return list(map(len, served))
