"""The actor that a worker lives in. On Ray, it prepares the process before the worker's imports run."""

import asyncio
import contextlib
import ctypes
import gc
import inspect
import os
import pkgutil
import signal
import socket
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray

from nemo_rl.distributed.caches import keep_compile_caches_on_this_node
from nemo_rl.distributed.imports import importing
from nemo_rl.distributed.network import hold_port, interface_settings
from nemo_rl.errors import RunError, UserError, WorkerLost

HEARTBEAT = "heartbeat"  # a thread that answers while the worker computes
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _PR_SET_PDEATHSIG = -1, -4, 1


class Worker:
    def before_call(self, method: str) -> None:
        """Runs before every call from the driver."""

    async def watch(self) -> None:
        """Raises when something that the worker started has died. It never returns."""
        await asyncio.Event().wait()


@dataclass(frozen=True)
class CallStack:
    calls: tuple[str, ...]
    stack: tuple[str, ...]  # of the call that is running; empty while all of them wait


class Actor:
    def __init__(self, log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        self._log = log
        self._built = asyncio.Event()
        self._calls: list[str] = []
        self._held_ports: list[socket.socket] = []

    @ray.method(concurrency_group=HEARTBEAT)
    async def pid(self) -> int:
        return os.getpid()

    @ray.method(concurrency_group=HEARTBEAT)
    async def call_stack(self) -> CallStack:
        frames = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
        ours = [stack for stack in map(traceback.extract_stack, frames) if any(f.filename == __file__ for f in stack)]
        return CallStack(tuple(sorted(set(self._calls) - {"watch"})), tuple(ours[0].format() if ours else ()))

    async def free_port(self, address: str) -> int:
        self._held_ports.append(hold_port(address))  # its server starts much later, after the imports
        return int(self._held_ports[-1].getsockname()[1])

    async def build(self, class_path: str, *args: Any) -> UserError | RunError | None:
        try:
            keep_compile_caches_on_this_node()
            with importing():
                worker_class = pkgutil.resolve_name(class_path)
            self._worker: Worker = worker_class(*args)
        except BaseException as error:
            return self._report(error)
        gc.collect()
        gc.freeze()  # a full collection would search the model's objects, which stalls an engine for 0.4 s
        self._built.set()
        return None

    async def call(self, method: str, *args: Any) -> Any:
        self._calls.append(method)
        try:
            await self._built.wait()
            self._worker.before_call(method)
            result = getattr(self._worker, method)(*args)
            return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or ((task := asyncio.current_task()) and task.cancelling()):
                raise  # the driver is in this process, and is stopping
            return self._report(error)
        finally:
            self._calls.remove(method)

    def _report(self, error: BaseException) -> UserError | RunError:
        """The error to return. Only its text crosses to the driver, which may not be able to unpickle an engine's."""
        with contextlib.suppress(OSError), self._log.open("a") as log:  # the error may be a full disk
            traceback.print_exception(error, file=log)
        if isinstance(error, UserError | WorkerLost):
            return error
        text = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"[:2000]
        return RunError(text)


class RayActor(Actor):
    def __init__(self, environment: dict[str, str], import_path: list[str], log: Path, share_of_cores: float) -> None:
        super().__init__(log)
        os.setpgrp()  # so that whatever it starts can be ended with it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Ray's own exit may wait for a head that is gone
        threads = max(1, int(min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1) * share_of_cores))
        os.environ.update(interface_settings(environment["VLLM_HOST_IP"]))
        os.environ.update({"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)} | environment)
        sys.path += [folder for folder in import_path if folder not in sys.path]
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        if not environment["CUDA_VISIBLE_DEVICES"]:
            keep_freed_memory()


def keep_freed_memory() -> None:
    """Otherwise every large CPU tensor is paged in anew, which costs a quarter of a step."""
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
