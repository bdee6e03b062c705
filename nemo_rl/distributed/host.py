"""The Ray actor that a worker lives in. It prepares the process before the worker's imports run."""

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
from nemo_rl.distributed.network import hold_port, interface_settings
from nemo_rl.errors import RunError, UserError, WorkerLost

ASIDE = "aside"  # a thread that answers while the worker computes
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _PR_SET_PDEATHSIG = -1, -4, 1


class Worker:
    async def watch(self) -> None:
        """Raises when something that the worker started has died. It never returns."""
        await asyncio.Event().wait()


@dataclass(frozen=True)
class Failure:
    error: UserError | RunError


@dataclass(frozen=True)
class Whereabouts:
    calls: tuple[str, ...]
    stack: tuple[str, ...]  # of the call that is running; empty while all of them wait


class Host:
    def __init__(self, environment: dict[str, str], import_path: list[str], log: Path, share_of_cores: float) -> None:
        os.setpgrp()  # so that whatever it starts can be ended with it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Ray's own exit may wait for a head that is gone
        threads = max(1, int(min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1) * share_of_cores))
        os.environ.update(interface_settings(environment["VLLM_HOST_IP"]))
        os.environ.update({"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)} | environment)
        sys.path += [folder for folder in import_path if folder not in sys.path]
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        if not environment["CUDA_VISIBLE_DEVICES"]:
            # Keep freed memory: otherwise every large CPU tensor is paged in anew, which costs a quarter of a step.
            ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        self._built, self._calls = asyncio.Event(), list[str]()
        self._held_ports: list[socket.socket] = []

    @ray.method(concurrency_group=ASIDE)
    async def pid(self) -> int:
        return os.getpid()

    @ray.method(concurrency_group=ASIDE)
    async def whereabouts(self) -> Whereabouts:
        frames = sys._current_frames()
        stacks = [traceback.extract_stack(frame) for own, frame in frames.items() if own != threading.get_ident()]
        ours = [stack for stack in stacks if any(frame.filename == __file__ for frame in stack)]
        return Whereabouts(tuple(sorted(set(self._calls) - {"watch"})), tuple(ours[0].format() if ours else ()))

    async def free_port(self, address: str) -> int:
        self._held_ports.append(hold_port(address))  # its server starts much later, after the imports
        return int(self._held_ports[-1].getsockname()[1])

    async def build(self, worker_class: str, *args: Any) -> Failure | None:
        try:
            keep_compile_caches_on_this_node()
            self._worker: Worker = _imported(worker_class)(*args)
        except BaseException as error:
            return _report(error)
        gc.collect()
        gc.freeze()  # a full collection would search the model's objects, which stalls an engine for 0.4 s
        self._built.set()
        return None

    async def call(self, method: str, *args: Any) -> Any:
        self._calls.append(method)
        try:
            await self._built.wait()
            result = getattr(self._worker, method)(*args)
            return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            return _report(error)
        finally:
            self._calls.remove(method)


def kill_group(pid: int) -> None:
    """Also one that is frozen, and the children of one that is dead, which would keep its GPU's memory."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _imported(name: str) -> Any:
    """Modules are never garbage, and searching them for it is a quarter of the time that torch takes to import."""
    gc.disable()
    found = pkgutil.resolve_name(name)
    gc.freeze()
    gc.enable()
    return found


def _report(error: BaseException) -> Failure:
    """Only text crosses to the driver, which may not be able to unpickle an engine's exception."""
    traceback.print_exc()
    if isinstance(error, UserError | WorkerLost):
        return Failure(error)
    return Failure(RunError(str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"[:2000]))
