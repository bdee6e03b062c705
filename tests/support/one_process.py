"""Whole commands with every worker in one process. Only Ray is left out, whose start is most of a tiny run's time.

It serves for one policy rank and the embedded engine.
"""

import asyncio
import contextlib
import inspect
import multiprocessing
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ray
import torch

from nemo_rl.algorithms import serving, setup
from nemo_rl.cli.main import main
from nemo_rl.distributed import placement, workers
from nemo_rl.distributed.host import Failure, Whereabouts, _report
from nemo_rl.distributed.network import hold_port
from nemo_rl.generation import replica
from tests.support.recipes import SHORT, TINY, read_metrics

multiprocessing.set_forkserver_preload(["tests.support.warm"])


class _Actor:
    """Answers as Ray's handle of a `Host` would. Arguments and results are copies, as they would be there."""

    def __getattr__(self, name):
        method = getattr(type(self), f"_{name}")

        async def remote(*arguments):
            try:
                return _copy(await method(self, *_copy(arguments)))
            except BaseException as error:
                if asyncio.current_task().cancelling():  # by the caller, which on Ray does not reach the worker
                    raise
                return _report(error)

        return type("Method", (), {"remote": staticmethod(remote)})

    async def _pid(self):
        return None

    async def _whereabouts(self):
        return Whereabouts((), ())

    async def _free_port(self, address):
        holder = hold_port(address)
        vars(self).setdefault("held_ports", []).append(holder)
        return holder.getsockname()[1]

    async def _build(self, worker_class, *arguments):
        vars(self)["worker"] = pkgutil.resolve_name(worker_class)(*arguments)

    async def _call(self, method, *arguments):
        if method == "watch":
            await asyncio.Event().wait()
        if method in ("connect", "receive"):  # these and the next block until the link's other end joins in
            return await asyncio.to_thread(asyncio.run, getattr(self.worker, method)(*arguments))
        if method == "open_refit_links":
            return await asyncio.to_thread(getattr(self.worker, method), *arguments)
        result = getattr(self.worker, method)(*arguments)
        return await result if inspect.isawaitable(result) else result


def _copy(value):
    return value if isinstance(value, Failure) else pickle.loads(pickle.dumps(value, 5))


def _start_process(name, devices, peers, env_vars, log_folder, timeout):
    return workers.RemoteWorker(name, _Actor(), devices[0], log_folder / name, timeout)


def _command(arguments, engine, prepare, folder):
    torch.set_num_threads(1)
    ray.put, ray.kill, workers.start_process = lambda value: value, lambda actor: None, _start_process
    placement._nodes = lambda: [placement.Device("here", "127.0.0.1", "127.0.0.1")]
    setup.ray_runtime = serving.ray_runtime = lambda cluster: contextlib.nullcontext()
    if engine:
        replica.ENGINES = dict.fromkeys(replica.ENGINES, f"tests.support.{engine}")
    if prepare:
        prepare()
    with (folder / "out").open("w") as sys.stdout, (folder / "err").open("w") as sys.stderr:
        try:
            main(arguments)
        finally:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


def run(*arguments, engine=None, status=0, prepare=None):
    """`nemo-rl ARGUMENTS`, with an engine of faults.py if one is named. Its process calls `prepare` first."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("forkserver")
        process = context.Process(target=_command, args=(arguments, engine, prepare, Path(folder)))
        process.start()
        process.join(600)
        process.kill()
        output, errors = ((Path(folder) / name).read_text() for name in ("out", "err"))
    assert status in (None, process.exitcode), output + errors
    return subprocess.CompletedProcess(arguments, process.exitcode, output, errors)


def training(log_dir, *overrides, recipe=TINY):
    return ["train", "--config", recipe, f"logger.log_dir={log_dir}", "logger.monitor_gpus=false", *overrides]


def train(log_dir, *overrides, recipe=TINY, engine=None):
    """The metrics of a short run."""
    run(*training(log_dir, *SHORT, *overrides, recipe=recipe), engine=engine)
    return read_metrics(log_dir)


def failure(log_dir, *overrides, recipe=TINY, engine=None, status=1):
    return run(*training(log_dir, *SHORT, *overrides, recipe=recipe), engine=engine, status=status).stderr
