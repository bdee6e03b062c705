"""Time and peak host memory of loading, saving, refitting and exporting, at two model sizes, on 2 CPU ranks.

Usage: python benchmarks/weight_movement.py [SCRATCH_FOLDER]
A row fails if a rank's memory grows by more than four buckets plus a quarter of its own shard; an asynchronous save
may also stage the shard once. The model is GLM-5.2's shape at a hidden size of 512, in float32, with TP 2 and EP 2.
"""

import gc
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.checkpointing.export import export
from nemo_rl.checkpointing.tensors import write_index
from nemo_rl.config import load_config
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.distributed.process_group import Membership, StoreAddress
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.checkpoint import restore, start_save
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.policy.trainer import Trainer
from nemo_rl.refit.checksum import checksums
from nemo_rl.refit.encoding import PartEncoder, RefitEncoding
from nemo_rl.refit.plan import Destination, find_holders
from nemo_rl.refit.receiver import ROUNDS_PER_CALL, Connection, Receiver
from nemo_rl.refit.routing import make_refit_plan
from nemo_rl.refit.sender import Sender, Transport
from nemo_rl.refit.table import Inventory
from nemo_rl.refit.transports import SharedBuffer
from nemo_rl.refit.verification import Acknowledgement, ChecksumVerifier
from nemo_rl.refit.weight_sets import WeightSet

RANKS, BUCKET, LAYERS, CPU = 2, 16 << 20, (2, 20), torch.device("cpu")
SHAPE = "hidden_size:512,moe_intermediate_size:512,n_routed_experts:16,first_k_dense_replace:0,indexer_types:null"


def gathered(value: Any) -> list[Any]:
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    return values


def memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def measure(work: Callable[[], object]) -> tuple[float, int]:
    """The slowest rank's seconds, and the most that any rank's peak rose."""
    gc.collect()
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory("VmRSS"), time.perf_counter()
    work()
    seconds, growth = zip(*gathered((time.perf_counter() - start, memory("VmHWM") - before)), strict=True)
    return max(seconds), max(growth)


def save(trainer: Trainer, spec: PolicySpec, checkpoint: Checkpoint) -> None:
    for folder in (checkpoint.tensors, checkpoint.model_files):
        folder.mkdir(parents=True, exist_ok=True)
    blocks = gathered(start_save(trainer, spec, checkpoint.tensors, with_optimizer=True).result())
    if dist.get_rank() == 0:
        write_index(checkpoint.tensors, [block for own in blocks for block in own])
        (checkpoint.model_files / "config.json").write_text(json.dumps(spec.model.hf_config))
        checkpoint.write_state(Progress(1), {})


def load(trainer: Trainer, spec: PolicySpec) -> None:
    for shard in trainer.shards:
        shard.data.copy_(spec.initial_value(shard.weight, CPU, shard.region))


def refit(trainer: Trainer, spec: PolicySpec) -> None:
    """To an engine worker beside each rank that wants the whole model, and only verifies what it gets."""
    tensors, rank = {shard.weight.name: shard.data for shard in trainer.shards}, dist.get_rank()
    parts, key = {shard.weight.name: shard.part for shard in trainer.shards}, WeightSet.MODEL
    workers = [Destination(str(own), "cpu") for own in range(RANKS)]
    inventory = Inventory(spec.model.weights, find_holders(gathered(parts)), workers, RANKS, "float32")
    plan, table = make_refit_plan(inventory, range(RANKS), 2 * BUCKET, colocated=True), inventory.table
    encoder = PartEncoder(RefitEncoding("float32"), parts, tensors.__getitem__, CPU)
    member = Membership(rank, RANKS, StoreAddress("127.0.0.1", 0, 600), on_gpu=False)
    sender = Sender(member, "127.0.0.1", CPU, {key: (table, plan.by_rank[rank], encoder)}, Transport(None))
    connection = Connection({key: (table, plan.deliveries[str(rank)])}, sender.endpoints[str(rank)])
    with patch.object(SharedBuffer, "open", return_value=sender._buffer):  # a second mapping would be counted twice
        receiver = Receiver(str(rank), connection, CPU)
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(sender.send, key)
        for round_ in range(0, plan.rounds, ROUNDS_PER_CALL):
            receiver.receive(round_, lambda tensors: None)
    answer = Acknowledgement("engine", 0, gathered(receiver.receipt([])))
    ChecksumVerifier(inventory).verify(0, gathered(sending.result().checksums), [answer])


def one_size(layers: int, folder: Path) -> dict[str, tuple[float, int, int]]:
    def specified(async_save: bool) -> PolicySpec:
        overrides = [
            f"cluster.cpu_ranks={RANKS}",
            f"policy.hf_config_overrides={{{SHAPE},num_hidden_layers:{layers}}}",
            "policy.megatron_cfg={tensor_model_parallel_size:2,expert_model_parallel_size:2}",
            f"policy.megatron_cfg.checkpoint.async_save={async_save}",
        ]
        config = load_config("grpo-glm5.2-tiny-1n0g-megatron", overrides)
        plan = make_plan(config)
        return PolicySpec(config.policy, plan.model, plan.policy, None, seed=0, keeps_reference=False)

    spec, checkpoint = specified(async_save=False), Checkpoint(folder / "step_1")
    trainer = Trainer(spec, CPU, timedelta(minutes=10))
    weights = sum(parameter.nbytes for parameter in trainer.model.parameters())
    shard = weights + sum(
        tensor.nbytes for state in trainer.optimizer.state.values() for tensor in state.tensors.values()
    )
    original = checksums(trainer.model.parameters(), trainer.device)
    works: dict[str, Callable[[], object]] = {
        "save": lambda: save(trainer, spec, checkpoint),
        "resume": lambda: restore(trainer, spec, checkpoint.tensors, 0),
        "export": lambda: dist.get_rank() or export(checkpoint, folder / "model", BUCKET),
        "load": lambda: load(trainer, replace(spec, files=find_tensors(str(folder / "model"), spec.model))),
        "refit": lambda: refit(trainer, spec),
        "asynchronous save": lambda: save(trainer, specified(async_save=True), checkpoint),
    }
    limit = 4 * BUCKET + shard // 4
    results = {name: (*measure(work), limit + shard * name.startswith("async")) for name, work in works.items()}
    assert checksums(trainer.model.parameters(), trainer.device) == original
    if dist.get_rank() == 0:
        print(
            f"{sum(w.size for w in spec.model.weights):,} parameters; a rank's shard is {shard >> 20} MiB", flush=True
        )
    return results


def run(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    one_size(1, folder / "warm-up")
    small, large = (one_size(layers, folder / str(layers)) for layers in LAYERS)
    if rank == 0:
        print("\n| Work | Small: time, added peak (limit) | Large | Time ratio |\n|---|---|---|---|")
        for name in small:
            cells = [f"{own[0]:.2f} s, {own[1] >> 20} MiB ({own[2] >> 20})" for own in (small[name], large[name])]
            print(f"| {name} | {' | '.join(cells)} | {large[name][0] / small[name][0]:.1f} |")
    assert all(growth <= limit for results in (small, large) for _, growth, limit in results.values())


if __name__ == "__main__":
    restrict_connections(load_config("grpo-glm5.2-tiny-1n0g-megatron").cluster)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # freed memory goes back at once, and hides no later growth
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        torch.multiprocessing.spawn(run, (Path(scratch),), RANKS)
