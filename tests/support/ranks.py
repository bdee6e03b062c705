"""Running functions on several real ranks. They are forked from one process that has imported Megatron."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state

TIMEOUT = timedelta(seconds=120)
multiprocessing.set_forkserver_preload(["tests.support.warm"])


def on_ranks(count, jobs, device="cpu"):
    """`jobs` maps a name to (function, *arguments). Returns, by name, each rank's `function(device, *arguments)`.

    `device` is cpu or nccl. Where there are too few GPUs, ranks share them as under `cluster.ranks_per_gpu`.
    """
    method = "spawn" if Path("/dev/nvidiactl").exists() else "forkserver"  # importing Megatron starts CUDA
    with tempfile.TemporaryDirectory() as folder:
        arguments = (count, pickle.dumps(jobs), device, Path(folder))
        torch.multiprocessing.start_processes(_rank, arguments, count, start_method=method)
        results = [pickle.loads((Path(folder) / str(rank)).read_bytes()) for rank in range(count)]
    return {name: [own[name] for own in results] for name in jobs}


def _rank(rank, count, jobs, kind, folder):
    faulthandler.enable()
    torch.set_num_threads(1)
    device = torch.device("cpu") if kind == "cpu" else torch.device("cuda", rank % torch.cuda.device_count())
    if kind != "cpu":
        os.environ.update(NCCL_HOSTID=f"share-{rank // torch.cuda.device_count()}", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(device)
    backend = "nccl" if kind == "nccl" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", TIMEOUT, world_size=count, rank=rank)
    dist.all_reduce(torch.zeros(1, device=device))
    results = {}
    for name, (function, *arguments) in pickle.loads(jobs).items():
        results[name] = function(device, *arguments)
        _end_subgroups()
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


def _end_subgroups():
    """Megatron leaves most of its groups behind, and the threads of a few hundred bring a machine to a halt."""
    dist.barrier()
    parallel_state.destroy_model_parallel()
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    gc.collect()
