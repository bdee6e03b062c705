"""The driver's and a rank's own work for a refit, a save and a resume of GLM-5.1 on 512 simulated ranks.

    python benchmarks/scale.py [SCRATCH_FOLDER]

The table of tensors and the layouts are the recipe's. Each matrix, bucket and block has a 256th of its bytes, so a time
is that of the host's work, and not of moving bytes. Times are CPU seconds, and the script fails if one is over 2.

The driver is real, and calls 512 ranks and their engines through Ray. One actor plays them all. It runs a rank's real
code, and that of its engine worker up to the loader, whenever the rank has more pieces than any before it. All weights
are zero, so the other ranks' answers are known, and an all-to-all delivers zeros. The driver verifies all of them.
The last table is a model, from the plan at the real sizes.
"""

import asyncio
import gc
import itertools
import pickle
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nemo_rl.config import Config, load_config
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.network import restrict_connections

restrict_connections(ClusterConfig())
sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.simulated import planned_traffic, policy_parts  # noqa: E402
from benchmarks.simulated_ranks import Cluster, SimulatedWorker  # noqa: E402
from nemo_rl.checkpointing import tensors  # noqa: E402
from nemo_rl.checkpointing.checkpoint import OPTIMIZER_STATE  # noqa: E402
from nemo_rl.checkpointing.tensors import Piece, RankFile, StoredTensors, write_index, write_pieces  # noqa: E402
from nemo_rl.distributed.placement import reserve  # noqa: E402
from nemo_rl.distributed.process_group import StoreAddress  # noqa: E402
from nemo_rl.distributed.ray_cluster import ray_cluster  # noqa: E402
from nemo_rl.distributed.workers import start_process  # noqa: E402
from nemo_rl.models.model import read_model  # noqa: E402
from nemo_rl.models.table import Weight  # noqa: E402
from nemo_rl.planning.hardware import GPUS  # noqa: E402
from nemo_rl.planning.plan import Plan, make_plan  # noqa: E402
from nemo_rl.planning.refit_sizes import bucket_bytes  # noqa: E402
from nemo_rl.planning.timing.rates import Rates  # noqa: E402
from nemo_rl.refit.coordinator import WeightTransfer  # noqa: E402
from nemo_rl.refit.plan import ShardIndex, find_holders  # noqa: E402
from nemo_rl.refit.weight_sets import WeightSet  # noqa: E402

RECIPE, NARROWER, LIMIT_S = "grpo-glm5.1-64n8g-megatron", 256, 2
CPUS = ClusterConfig(gpus_per_node=0)
APART = "policy.generation.colocated={enabled:false,resources:{num_nodes:64}}"
PLACEMENTS = {"colocated": [], "engines on 64 more nodes": ["cluster.num_nodes=128", APART]}
SECONDS = defaultdict[str, dict[str, float]](dict)  # by work, and by who does it
PICKLED: dict[str, int] = {}  # by work, the bytes to and from the driver


@contextmanager
def timing(work: str, who: str) -> Iterator[None]:
    start = time.process_time()
    yield
    SECONDS[work][who] = max(SECONDS[work].get(who, 0), time.process_time() - start)


def narrowed(weight: Weight) -> Weight:
    """No rank cuts the axis that shrinks."""
    if len(weight.shape) < 2:
        return weight
    shape = (size if axis == (weight.split or 0) else -(-size // NARROWER) for axis, size in enumerate(weight.shape))
    return replace(weight, shape=tuple(shape))


async def refit(placement: str, config: Config, plan: Plan, folder: Path) -> None:
    weights, (device,) = list(map(narrowed, plan.model.weights)), await reserve(CPUS, 1)
    host = start_process("cluster", [device], 1, {}, folder, timeout=3600)
    store = None if plan.colocated else StoreAddress(device.address, await host.free_port(), 3600)
    await host.build(Cluster, config, plan, weights, store)
    trainers = [SimulatedWorker(host, "rank", rank) for rank in range(plan.policy.ranks)]
    engines = [SimulatedWorker(host, "engine", n) for n in range(plan.engines.ranks // plan.engines.engine_ranks)]
    bucket = int(bucket_bytes(config, plan.model.weights)) // 2 // NARROWER

    async def measured(work: str, run: Callable[[], Any]) -> Any:
        with timing(work, "driver"):
            result = await run()
        seconds, PICKLED[work] = await host.call(Cluster.take_costs)
        SECONDS[work] |= seconds
        return result

    arguments = trainers, engines, {WeightSet.MODEL: weights}, "bfloat16", bucket, store
    transfer = await measured(f"Connecting, {placement}", lambda: WeightTransfer.connect(*arguments))
    for version in range(2):
        await measured(f"A refit, {placement}", lambda version=version: transfer.send(version))
    await host.end()


def piece_of(prefix: str, weight: Weight, part: ShardIndex, device: str) -> Piece:
    axis, dtype = weight.split or 0, torch.float32 if prefix else torch.bfloat16
    shape = [size // part.count if own == axis else size for own, size in enumerate(weight.shape)]
    offsets = tuple(part.index * size * (own == axis) for own, size in enumerate(shape))
    return Piece(prefix + weight.name, weight.shape, offsets, torch.zeros(shape, dtype=dtype, device=device))


def save_and_resume(plan: Plan, folder: Path) -> None:
    """With Adam's state. A part's replicas take turns to write it. Only the files that one rank reads have values."""
    tensors.BLOCK_BYTES //= NARROWER
    weights = {weight.name: narrowed(weight) for weight in plan.model.weights}
    parts, turns = policy_parts(plan, list(weights.values())), itertools.count()
    shares = [[] for _ in parts]
    for name, holders in find_holders(parts).items():
        turn = next(turns)
        for (index, replicas), prefix in itertools.product(enumerate(holders), ("", *OPTIMIZER_STATE)):
            shares[replicas[turn % len(replicas)]].append((prefix, weights[name], ShardIndex(index, len(holders))))
    reader = max(range(len(parts)), key=lambda rank: len(shares[rank]))
    answers = []
    for rank, share in enumerate(shares):
        if any(parts[reader].get(weight.name) == part for _, weight, part in share):
            pieces = [piece_of(*own, "cpu") for own in share]
            with timing("A save", "rank"):
                answers += map(pickle.dumps, write_pieces(folder, rank, pieces))
            continue
        name, pieces = f"__{rank}_0.distcp", [cut for own in share for cut in piece_of(*own, "meta").in_blocks()]
        starts = [0, *itertools.accumulate(piece.data.nbytes for piece in pieces)]
        blocks = [own.as_block(name, at, own.data.nbytes, "0" * 16) for own, at in zip(pieces, starts, strict=False)]
        with (folder / name).open("wb") as file:
            file.truncate(starts[-1])  # a hole, which takes no room
        answers.append(pickle.dumps(RankFile.of(blocks)))
    with timing("A save", "driver"):
        write_index(folder, list(map(pickle.loads, answers)))
    PICKLED["A save"], PICKLED["A resume"] = sum(map(len, answers)), 0

    with timing("A resume", "driver"):
        StoredTensors(folder)
    wanted = [("", weights[name], part) for name, part in parts[reader].items()]
    pieces = [piece_of(*own, "cpu") for own in wanted + [own for own in shares[reader] if own[0]]]
    for piece in pieces:
        piece.data.fill_(1)
    with timing("A resume", "rank"):
        stored = StoredTensors(folder, {kind + name for name in parts[reader] for kind in ("", *OPTIMIZER_STATE)})
        for piece in pieces:
            stored.read_into(piece)
    assert not any(piece.data.any() for piece in pieces)


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    gc.set_threshold(200_000)  # as the command sets it
    RankFile.of([piece_of("", Weight("w", (1,), "w"), ShardIndex(0, 1), "cpu").as_block("f", 0, 0, "")])  # its imports
    configs = {placement: load_config(RECIPE, overrides) for placement, overrides in PLACEMENTS.items()}
    plans = {
        key: make_plan(own, model=read_model(own.policy, use_published_sizes=True)) for key, own in configs.items()
    }
    with ray_cluster(CPUS):
        gc.freeze()
        for placement, plan in plans.items():
            asyncio.run(refit(placement, configs[placement], plan, folder))
    save_and_resume(plans["colocated"], folder)
    print("| Work | The driver | The busiest rank | Its engine worker | Pickled |\n|---|---|---|---|---|")
    for work, seconds in SECONDS.items():
        cells = (f"{seconds[who]:.2f} s" if who in seconds else "" for who in ("driver", "rank", "worker"))
        print(f"| {work} | {' | '.join(cells)} | {PICKLED[work] / 1e6:.0f} MB |")
    print("\n| On H100s | Rounds | Gathered | Forwarded | Received | Pieces | Modelled |\n|" + "---|" * 7)
    for placement, plan in plans.items():
        traffic = planned_traffic(configs[placement], plan)
        sizes = " | ".join(f"{own / 1e9:.1f} GB" for own in (traffic.gathered, traffic.forwarded, traffic.received))
        seconds = traffic.seconds(plan, Rates(GPUS["H100"], configs[placement].cluster.gpus_per_node, 2))
        print(f"| {placement} | {traffic.rounds} | {sizes} | {traffic.pieces:,} | {seconds:.2f} s |")
    assert all(own < LIMIT_S for seconds in SECONDS.values() for own in seconds.values()), "a time is over the limit"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        main(Path(scratch))
