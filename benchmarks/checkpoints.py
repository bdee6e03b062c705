"""Time and peak memory of saving, resuming and exporting at two model sizes.

Usage: python benchmarks/checkpoints.py [SCRATCH_FOLDER]
The models have GLM-5.2's shape at a hidden size of 512, in float32, on one CPU rank, with 16 and 170 experts a layer.
Processor time is given as user + kernel. Two control rows show what the page cache and the disk alone cost.
A row fails if its user time or its added memory grows over 1.5 times as fast as the parameters.
"""

import gc
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open

from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.checkpointing.export import export
from nemo_rl.checkpointing.tensors import write_index
from nemo_rl.config import load_config
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.checkpoint import restore, start_save
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.policy.trainer import Trainer
from nemo_rl.refit.checksum import checksums

TINY = "grpo-glm5.2-tiny-1n0g-megatron"
SHAPE = "hidden_size:512,moe_intermediate_size:512,num_hidden_layers:2,first_k_dense_replace:0,indexer_types:null"
CONTROL, READING_CONTROL = "Writing as many bytes, with nothing else", "Reading as many bytes, with nothing else"
EXPERTS, FILE_BYTES, NOISE_BYTES = (16, 170), 32 << 20, 8 << 20


@dataclass(frozen=True)
class Cost:
    seconds: float
    user_seconds: float
    kernel_seconds: float
    added_bytes: int

    def __str__(self) -> str:
        processor = f"{self.user_seconds:.2f} + {self.kernel_seconds:.2f} s"
        return f"{self.seconds:.2f} s | {processor} | {self.added_bytes >> 20} MiB"


def memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def measure(work: Callable[[], Any]) -> tuple[Cost, Any]:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory("VmRSS"), os.times()
    result, end = work(), os.times()
    seconds = end.elapsed - start.elapsed, end.user - start.user, end.system - start.system
    return Cost(*seconds, memory("VmHWM") - before), result


def write_plainly(file: Path, size: int) -> None:
    with file.open("wb") as out:
        out.writelines([os.urandom(1 << 20)] * (size >> 20))
        out.flush()
        os.fsync(out.fileno())


def read_plainly(folder: Path) -> None:
    for file in folder.iterdir():
        with file.open("rb") as source:
            while source.read(1 << 20):
                pass


def leave_the_cache(folder: Path) -> None:
    """A real resume reads from the disk, at either size."""
    for file in folder.iterdir():
        with file.open("rb") as source:
            os.fsync(source.fileno())
            os.posix_fadvise(source.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_size(experts: int, folder: Path) -> tuple[int, dict[str, Cost]]:
    def specified(async_save: bool) -> PolicySpec:
        overrides = [
            f"policy.hf_config_overrides={{{SHAPE},n_routed_experts:{experts}}}",
            f"policy.megatron_cfg.checkpoint.async_save={async_save}",
        ]
        plan = make_plan(config := load_config(TINY, overrides))
        return PolicySpec(config.policy, plan.model, plan.policy, None, seed=0, keeps_reference=False)

    def save(spec: PolicySpec, name: str) -> Checkpoint:
        (checkpoint := Checkpoint(folder / name)).tensors.mkdir(parents=True)
        start = time.perf_counter()
        saving = start_save(trainer, spec, checkpoint.tensors, with_optimizer=True)
        pauses[name] = time.perf_counter() - start
        write_index(checkpoint.tensors, saving.result())
        return checkpoint

    plain, asynchronous, costs, pauses = specified(False), specified(True), {}, {}
    trainer = Trainer(plain, torch.device("cpu"), timedelta(minutes=10))
    original = checksums(trainer.model.parameters(), trainer.device)
    costs["Save"], checkpoint = measure(lambda: save(plain, "plain"))
    size = sum(file.stat().st_size for file in checkpoint.tensors.iterdir())
    shutil.rmtree(checkpoint.folder)
    costs[CONTROL], _ = measure(lambda: write_plainly(folder / "control", size))
    (folder / "control").unlink()
    costs["Asynchronous save, until written"], checkpoint = measure(lambda: save(asynchronous, "asynchronous"))
    checkpoint.model_files.mkdir()
    (checkpoint.model_files / "config.json").write_text(json.dumps(plain.model.hf_config))
    checkpoint.write_state(Progress(1), {})
    for shard in trainer.shards:
        shard.data.zero_()
    leave_the_cache(checkpoint.tensors)
    costs[READING_CONTROL], _ = measure(lambda: read_plainly(checkpoint.tensors))
    leave_the_cache(checkpoint.tensors)
    costs["Resume"], _ = measure(lambda: restore(trainer, plain, checkpoint.tensors, 0))
    costs["Export"], _ = measure(lambda: export(checkpoint, folder / "model", FILE_BYTES))

    assert checksums(trainer.model.parameters(), trainer.device) == original
    files = json.loads((folder / "model" / "model.safetensors.index.json").read_text())["weight_map"]
    for shard in trainer.shards:
        with safe_open(folder / "model" / files[shard.weight.name], "pt") as file:
            assert torch.equal(file.get_tensor(shard.weight.name), shard.data)
    shutil.rmtree(folder)
    size = sum(weight.size for weight in plain.model.weights)
    print(f"{size:,} parameters. Training waits for", ", ".join(f"{own:.2f} s ({k})" for k, own in pauses.items()))
    return size, costs


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    _, (few, small), (many, large) = (one_size(experts, folder / str(experts)) for experts in (8, *EXPERTS))
    print("\n| Work | Small: time | Processor | Added peak | Large: time | Processor | Added peak |\n|" + "---|" * 7)
    print("\n".join(f"| {name} | {small[name]} | {large[name]} |" for name in small), flush=True)
    limit = 1.5 * many / few
    for name, cost in large.items():
        assert name in (CONTROL, READING_CONTROL) or cost.user_seconds <= limit * small[name].user_seconds, name
        assert cost.added_bytes <= limit * small[name].added_bytes + NOISE_BYTES, name


if __name__ == "__main__":
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # freed memory goes back at once, and hides no later growth
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"})
    restrict_connections(load_config(TINY).cluster)
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        main(Path(scratch))
