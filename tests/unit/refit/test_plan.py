"""Refit plans over seeded layouts of trainer and engines, and what planning expects of them."""

import math
from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest

from nemo_rl.models.lora import is_factor
from nemo_rl.models.model import read_model
from nemo_rl.models.quantised import ITEM_BYTES
from nemo_rl.planning.engine_memory import engine_memory
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.refit_sizes import layerwise_bytes, received_bytes
from nemo_rl.refit.plan import Destination, ShardIndex, choose_senders, find_holders, make_refit_plan
from nemo_rl.refit.weight_sets import WeightSet, weight_sets_of
from tests.support.recipes import lora, tiny

LAYERS, EXPERTS = 8, 8
SHAPE = f"num_hidden_layers:{LAYERS},n_routed_experts:{EXPERTS},first_k_dense_replace:1,indexer_types:null"
LARGER = f"policy.hf_config_overrides={{{SHAPE},vocab_size:320}}"
WEIGHTS = {weight.name: weight for weight in read_model(tiny(LARGER).policy).weights}


def holders_of(weights, stages, tensor=1, owners=1):
    return find_holders(
        [
            {
                w.name: ShardIndex(0, 1) if w.split is None else ShardIndex(rank, tensor)
                for w in weights
                if (w.layer or 0) * stages // LAYERS == stage
                and (w.expert is None or w.expert * owners // EXPERTS == owner)
            }
            for stage, owner, rank in product(range(stages), range(owners), range(tensor))
        ]
    )


def engine(tensor=1, has_own_experts=False, stages=1, name="e"):
    """Its workers, as vLLM's would describe themselves."""
    divided = {w.module for w in WEIGHTS.values() if w.split is not None and (w.expert is None or not has_own_experts)}
    return [
        Destination(
            f"{name} {stage} {rank}",
            "cpu",
            frozenset(range(rank, EXPERTS, tensor)) if has_own_experts else None,
            dict.fromkeys(divided, ShardIndex(rank, tensor)),
            frozenset(layer for layer in range(LAYERS) if layer * stages // LAYERS != stage),
        )
        for stage, rank in product(range(stages), range(tensor))
    ]


def plan_for(workers, holders, limit, weights=None, dtype="bfloat16", colocated=False):
    ranks = 1 + max(rank for parts in holders.values() for own in parts for rank in own)
    senders = choose_senders(workers, ["cpu"] * ranks, colocated)
    return make_refit_plan(weights or list(WEIGHTS.values()), holders, workers, senders, ranks, dtype, limit)


def seeded(seed):
    rng = np.random.default_rng(seed)
    stages, tensor, owners, engine_tensor, engine_stages = (int(rng.choice([1, 2, 4])) for _ in range(5))
    kind, limit = (engine_tensor, rng.random() < 0.5, engine_stages), int(rng.integers(1_000, 100_000))
    workers = [worker for replica in range(rng.integers(1, 3)) for worker in engine(*kind, name=replica)]
    holders = holders_of(WEIGHTS.values(), stages, tensor, owners)
    return workers, plan_for(workers, holders, limit, colocated=seed % 2), limit


def entries_of(plan, worker):
    return [entry for bucket in plan.deliveries[worker.name].buckets for entry in bucket]


@pytest.mark.parametrize("seed", range(20))
def test_each_worker_gets_its_shards_once_in_bounded_buckets(seed):
    workers, plan, limit = seeded(seed)
    for worker in workers:
        own = [w for w in WEIGHTS.values() if w.layer not in worker.absent_layers]
        own = [w for w in own if w.expert is None or worker.experts is None or w.expert in worker.experts]
        expected = [(w.name, w.size // worker.shards.get(w.module, ShardIndex(0, 1)).count) for w in own]
        assert sorted((entry.name, math.prod(entry.shape)) for entry in entries_of(plan, worker)) == sorted(expected)
        delivery = plan.deliveries[worker.name]
        for bucket, staged in zip(delivery.buckets, plan.buckets_by_rank[delivery.sender], strict=True):
            assert set(bucket) <= set(staged) and (len(staged) <= 1 or staged[-1].end <= limit)
            assert all(a.end <= b.offset for a, b in pairwise(staged))
            assert all(entry.end - entry.offset == math.prod(entry.shape) * ITEM_BYTES[entry.dtype] for entry in staged)


@pytest.mark.parametrize("seed", range(20))
def test_a_unit_is_complete_before_the_next_begins(seed):
    workers, plan, _ = seeded(seed)
    for worker in workers:
        units = [WEIGHTS[entry.name].unit for entry in entries_of(plan, worker)]
        assert sum(a != b for a, b in pairwise(units)) == len(set(units)) - 1


@pytest.mark.parametrize(("stages", "owners"), [(1, 4), (2, 2), (4, 1), (4, 2)])
def test_stages_and_expert_ranks_alternate(stages, owners):
    """A bucket holds two thirds of a layer's experts."""
    holders = holders_of(WEIGHTS.values(), stages, owners=owners)
    limit = 2 * sum(w.size for w in WEIGHTS.values() if w.unit == "1/experts") * 2 // 3
    plan = plan_for([engine(name=n)[0] for n in range(stages * owners)], holders, limit)
    rounds = [[entry for bucket in buckets for entry in bucket] for buckets in zip(*plan.buckets_by_rank, strict=True)]
    senders = [{holders[entry.name][0][0] for entry in entries} for entries in rounds]
    assert len({rank // owners for rank in senders[0] | senders[1]}) == stages
    of_experts = [
        own for own, entries in zip(senders, rounds, strict=True) if WEIGHTS[entries[0].name].expert is not None
    ]
    assert np.median(list(map(len, of_experts))) >= 0.75 * stages * owners


@pytest.mark.parametrize("layout", [(1, False, 1), (4, False, 1), (4, True, 1), (2, False, 2), (2, True, 4)])
def test_planning_knows_what_a_worker_receives_and_holds(layout):
    tensor, has_own_experts, stages = layout
    sizes = f"tensor_parallel_size:{tensor},expert_parallel_size:{tensor if has_own_experts else 1}"
    generation = f"backend:vllm,refit_bucket_mb:0.1,vllm_cfg:{{{sizes},pipeline_parallel_size:{stages}}}"
    config = tiny(LARGER, *lora(target_modules="[all-linear]"), f"policy.generation={{{generation}}}")
    model, workers, plan = read_model(config.policy), engine(*layout), {}
    for weight_set, weights in weight_sets_of(model, drafts=False).items():
        plan[weight_set] = plan_for(workers, holders_of(weights, 2, 2, 2), int(0.1 * 2**20), weights, "float32")
        modules = {weight.module for weight in weights}
        outline = {w for w in model.with_factors(model.served_outline) if w.module in modules}
        assert any(is_factor(w.name) for w in outline) == (weight_set is WeightSet.ADAPTER)
        received = [
            sum(entry.end - entry.offset for entry in entries_of(plan[weight_set], worker)) for worker in workers
        ]
        assert received_bytes(config, model, outline) == np.mean(received)

    peak = max(layerwise_peak(plan[WeightSet.MODEL].deliveries[worker.name].buckets) for worker in workers)
    assert peak <= layerwise_bytes(config, model) <= 2 * peak
    plain = tiny(LARGER, f"policy.generation={{{generation}}}")
    assert engine_memory(plain, read_model(plain.policy), GPUS["H100"]).loading == 0


def layerwise_peak(buckets):
    """A bucket's copies are made at once. A unit's go after its last has come, and it has been built."""
    sizes = [[(WEIGHTS[entry.name].unit, entry.end - entry.offset) for entry in bucket] for bucket in buckets]
    missing, kept, peak = Counter(unit for bucket in sizes for unit, _ in bucket), Counter(), 0
    for bucket in sizes:
        for unit, size in bucket:
            kept[unit] += size
            missing[unit] -= 1
        whole = [unit for unit in kept if not missing[unit]]
        peak = max(peak, kept.total() + max((kept[unit] for unit in whole), default=0))
        for unit in whole:
            del kept[unit]
    return peak
