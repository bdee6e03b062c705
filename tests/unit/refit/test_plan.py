"""Refit plans over seeded layouts of trainer and engines, and what planning expects of them."""

import math
from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest

from nemo_rl.models.lora import is_factor
from nemo_rl.models.model import read_model
from nemo_rl.planning.engine_memory import engine_memory
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.refit_sizes import layerwise_bytes, received_bytes
from nemo_rl.refit.plan import Destination, ShardIndex, choose_senders, find_holders
from nemo_rl.refit.routing import make_refit_plan
from nemo_rl.refit.table import Inventory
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


class Planned:
    def __init__(self, workers, holders, limit, weights=None, dtype="bfloat16", colocated=False):
        """`limit` is a bucket's."""
        self.ranks = 1 + max(rank for parts in holders.values() for own in parts for rank in own)
        self.workers, self.holders, self.limit = workers, holders, limit
        inventory = Inventory(weights or list(WEIGHTS.values()), holders, workers, self.ranks, dtype)
        senders = choose_senders(workers, ["cpu"] * self.ranks, colocated)
        self.plan, self.table = make_refit_plan(inventory, senders, 2 * limit, colocated), inventory.table
        self.piece_bytes = np.repeat(inventory.tensor_bytes // (n := np.diff(self.table.first_piece)), n)

    def buckets(self, worker):
        return self.plan.deliveries[worker.name].buckets(self.table)

    def entries(self, worker):
        return [entry for bucket in self.buckets(worker) for entry in bucket.entries]

    def sent(self):
        """The bytes to other ranks, by rank and round."""
        outgoing = (own.outgoing for own in self.plan.by_rank)
        return np.array([np.bincount(own[0], self.piece_bytes[own[2]], self.plan.rounds) for own in outgoing])


def seeded(seed):
    rng = np.random.default_rng(seed)
    stages, tensor, owners, engine_tensor, engine_stages = (int(rng.choice([1, 2, 4])) for _ in range(5))
    kind, limit = (engine_tensor, rng.random() < 0.5, engine_stages), int(rng.integers(1_000, 100_000))
    workers = [worker for replica in range(rng.integers(1, 3)) for worker in engine(*kind, name=replica)]
    return Planned(workers, holders_of(WEIGHTS.values(), stages, tensor, owners), limit, colocated=seed % 2)


@pytest.mark.parametrize("seed", range(20))
def test_each_worker_gets_its_shards_once_in_bounded_buckets_and_a_unit_before_the_next(seed):
    planned = seeded(seed)
    for worker in planned.workers:
        own = [w for w in WEIGHTS.values() if w.layer not in worker.absent_layers]
        own = [w for w in own if w.expert is None or worker.experts is None or w.expert in worker.experts]
        expected = [(w.name, w.size // worker.shards.get(w.module, ShardIndex(0, 1)).count) for w in own]
        assert sorted((entry.name, math.prod(entry.shape)) for entry in planned.entries(worker)) == sorted(expected)
        units = [WEIGHTS[entry.name].unit for entry in planned.entries(worker)]
        assert sum(a != b for a, b in pairwise(units)) == len(set(units)) - 1
        size = planned.plan.deliveries[worker.name].buffer_bytes
        assert size <= max(2 * planned.limit, 2 * max(w.size for w in WEIGHTS.values()) + 255)
        assert all(a.round < b.round for a, b in pairwise(planned.buckets(worker)))
        for bucket in planned.buckets(worker):
            length, last = bucket.slot.stop - bucket.slot.start, bucket.entries[-1]
            assert 0 <= bucket.slot.start < bucket.slot.stop <= size and last.offset + last.nbytes <= length
            assert len(bucket.entries) == 1 or length <= planned.limit
            assert all(a.offset + a.nbytes <= b.offset for a, b in pairwise(bucket.entries))


@pytest.mark.parametrize("seed", range(20))
def test_a_rank_sends_just_what_others_expect_of_it_and_at_most_a_buffer_in_a_round(seed):
    planned, expected = seeded(seed), {}
    for sender, plan in enumerate(planned.plan.by_rank):
        for route in plan.routes:
            pieces = (
                (b.round, e, n) for b in route.delivery.buckets(planned.table) for e in b.entries for n in e.pieces
            )
            for (round_, entry, piece), source in zip(pieces, route.sources.tolist(), strict=True):
                parts, count = planned.holders[entry.name], len(entry.pieces) * entry.shard.count
                holders = parts[(entry.shard.index * len(entry.pieces) + piece - entry.pieces[0]) * len(parts) // count]
                assert source == sender if sender in holders else source in holders
                expected.setdefault(source, []).extend([[round_, sender, piece]] * (source != sender))
    for rank, plan in enumerate(planned.plan.by_rank):
        assert sorted(plan.outgoing.T.tolist()) == sorted(expected.get(rank, []))
    assert planned.sent().max() <= max(2 * planned.limit, 2 * max(w.size for w in WEIGHTS.values()))


@pytest.mark.parametrize(("stages", "tensor", "owners"), [(1, 1, 4), (2, 2, 2), (4, 1, 1), (4, 1, 2), (4, 2, 4)])
def test_most_ranks_send_in_a_round_and_replicas_share_the_load(stages, tensor, owners):
    """A bucket holds two thirds of a layer's experts."""
    limit = 2 * sum(w.size for w in WEIGHTS.values() if w.unit == "1/experts") * 2 // 3
    workers = [engine(name=n)[0] for n in range(stages * tensor * owners)]
    sent = Planned(workers, holders_of(WEIGHTS.values(), stages, tensor, owners), limit).sent()
    assert np.median((sent > 0).mean(0)) >= 0.75
    by_stage = sent.sum(1).reshape(stages, -1)
    assert (by_stage.max(1) < 1.4 * by_stage.mean(1)).all()


@pytest.mark.parametrize("layout", [(1, False, 1), (4, False, 1), (4, True, 1), (2, False, 2), (2, True, 4)])
def test_planning_knows_what_a_worker_receives_and_holds(layout):
    tensor, has_own_experts, stages = layout
    sizes = f"tensor_parallel_size:{tensor},expert_parallel_size:{tensor if has_own_experts else 1}"
    generation = f"backend:vllm,refit_bucket_mb:0.1,vllm_cfg:{{{sizes},pipeline_parallel_size:{stages}}}"
    config = tiny(LARGER, *lora(target_modules="[all-linear]"), f"policy.generation={{{generation}}}")
    model, workers, plan = read_model(config.policy), engine(*layout), {}
    for weight_set, weights in weight_sets_of(model, drafts=False).items():
        plan[weight_set] = Planned(workers, holders_of(weights, 2, 2, 2), int(0.1 * 2**20), weights, "float32")
        modules = {weight.module for weight in weights}
        outline = {w for w in model.with_factors(model.served_outline) if w.module in modules}
        assert any(is_factor(w.name) for w in outline) == (weight_set is WeightSet.ADAPTER)
        received = [sum(entry.nbytes for entry in plan[weight_set].entries(worker)) for worker in workers]
        assert received_bytes(config, model, outline) == np.mean(received)

    peak = max(layerwise_peak(plan[WeightSet.MODEL].buckets(worker)) for worker in workers)
    assert peak <= layerwise_bytes(config, model) <= 2 * peak
    plain = tiny(LARGER, f"policy.generation={{{generation}}}")
    assert engine_memory(plain, read_model(plain.policy), GPUS["H100"]).loading == 0


def layerwise_peak(buckets):
    """A bucket's copies are made at once. A unit's go after its last has come, and it has been built."""
    sizes = [[(WEIGHTS[entry.name].unit, entry.nbytes) for entry in bucket.entries] for bucket in buckets]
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
