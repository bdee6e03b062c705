"""A worker as the driver sees it. Every wait has a time limit, and every failure names its worker."""

import asyncio
import contextlib
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl.config.secrets import concealed
from nemo_rl.distributed.actor import HEARTBEAT, CallStack, RayActor, Worker
from nemo_rl.distributed.network import NO_REPORTING
from nemo_rl.distributed.placement import Device
from nemo_rl.errors import RunError, UserError, WorkerLost

_LOG_LINES = 6
_ANSWER_SECONDS, _KILL_SECONDS, _LONGEST_PAUSE = 5, 60, 10


class RemoteWorker[W: Worker]:
    """Calls name a method of the worker's class, as in `await worker.call(PolicyWorker.step, 3)`."""

    def __init__(self, name: str, actor: Any, device: Device, log: Path, timeout: float) -> None:
        self.name, self.node, self.address = name, device.node, device.address
        self._actor, self._device, self._log, self._timeout = actor, device, log, timeout
        self._pid: int | None = None
        self._ending: asyncio.Task[None] | None = None
        self.failure: RunError | None = None  # why it is gone, or going
        self.on_failure: Callable[[RunError], None] = lambda error: None
        self.describe_hang: Callable[[], Awaitable[str]] | None = None

    async def free_port(self) -> int:
        return int(await self._result(self._send(RayActor.free_port, self.address), "starting", self._timeout))

    async def build[*Args](self, worker_class: Callable[[*Args], Worker] | str, *args: *Args) -> None:
        """A class that the driver cannot import is given as `module:name`."""
        path = worker_class if isinstance(worker_class, str) else f"{worker_class.__module__}:{worker_class.__name__}"
        await self._result(self._send(RayActor.build, path, *args), "starting", self._timeout)

    @overload
    async def call[*Args, R](self, method: Callable[[W, *Args], Coroutine[Any, Any, R]], *args: *Args) -> R: ...
    @overload
    async def call[*Args, R](self, method: Callable[[W, *Args], R], *args: *Args) -> R: ...
    async def call[*Args](self, method: Callable[[W, *Args], Any], *args: *Args) -> Any:
        return await self.call_within(self._timeout, method, *args)

    async def call_within[*Args](self, timeout: float, method: Callable[[W, *Args], Any], *args: *Args) -> Any:
        return await self._result(self._send(RayActor.call, method.__name__, *args), f"in {method.__name__}", timeout)

    async def watch(self) -> None:
        await self._result(self._send(RayActor.call, Worker.watch.__name__), "in the background", None)

    async def check_heartbeats(self, timeout: float) -> None:
        self._pid = await self._result(self._send(RayActor.pid), "starting", self._timeout)
        while True:
            await asyncio.sleep(min(timeout / 4, _LONGEST_PAUSE))
            await self._result(self._send(RayActor.pid), "to a heartbeat", timeout)

    async def call_stack(self) -> CallStack | None:
        """None if the worker does not answer."""
        with contextlib.suppress(TimeoutError):
            try:
                stack: CallStack = await asyncio.wait_for(self._send(RayActor.call_stack), _ANSWER_SECONDS)
                return stack
            except ray.exceptions.RayError as error:
                self._fail(self._death(error))
        return None

    async def end(self) -> None:
        """Once this returns, the worker's memory is free."""
        self.failure = self.failure or WorkerLost(f"{self.name} was ended.")
        self._ending = self._ending or asyncio.create_task(self._kill())
        await asyncio.shield(self._ending)

    def _send(self, method: Callable[..., Any], *args: Any) -> Any:
        return getattr(self._actor, method.__name__).remote(*args)

    async def _kill(self) -> None:
        if self._pid is not None:
            here = NodeAffinitySchedulingStrategy(self._device.node_id, False)
            killing = ray.remote(num_cpus=0, scheduling_strategy=here)(_kill_and_wait).remote(self._pid)
            with contextlib.suppress(TimeoutError, ray.exceptions.RayError):  # its node may be gone
                await asyncio.wait_for(killing, _KILL_SECONDS)
        ray.kill(self._actor)

    async def _result(self, reference: Any, doing: str, timeout: float | None) -> Any:
        try:
            result = await asyncio.wait_for(reference, timeout)
        except TimeoutError:
            key = "timeout_s" if timeout == self._timeout else "heartbeat_timeout_s"
            others = await self.describe_hang() if self.describe_hang and not self.failure else ""
            cause = f"gave no answer {doing} within cluster.{key} = {timeout:g}.{others}"
            raise self._fail(WorkerLost(self._about(cause))) from None
        except ray.exceptions.RayError as error:
            raise self._fail(self._death(error)) from None
        if isinstance(result, UserError):
            raise result
        if isinstance(result, RunError):
            message = self._about(f"failed {doing}: {result}")
            raise self._fail(WorkerLost(message)) if isinstance(result, WorkerLost) else RunError(message)
        return result

    def _fail(self, error: RunError) -> RunError:
        """The first cause stands. A copy is raised, since a traceback would keep every caller's data alive."""
        if self.failure is None:
            self.failure = error
            self.on_failure(error)
        return type(self.failure)(*self.failure.args)

    def _death(self, error: Exception) -> RunError:
        report = str(error)
        if "node has died" in report or "node was terminated" in report:  # no new process can start there
            return RunError(self._about("died: its node, or Ray on that node, went down."))
        cause = report.strip().splitlines()[-1][:500]
        if "connection error code 2" in report or "SIGKILL" in report:
            cause = "its process ended without warning (killed, out of memory, or crashed)."
        lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:] if self._log.exists() else []
        return WorkerLost(self._about(f"died: {cause}" + "".join(f"\n  | {concealed(line)[:200]}" for line in lines)))

    def _about(self, what: str) -> str:
        return f"{self.name} on {self.node} {what}\n  Its log is {self._log}"


def _kill_and_wait(group: int) -> None:
    """Kills even a frozen process, and the children of a dead one, which would keep its GPU's memory."""

    def is_alive(process: psutil.Process) -> bool:
        try:
            is_gone = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
            return os.getpgid(process.pid) == group and not is_gone
        except (psutil.Error, ProcessLookupError):
            return False

    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    left, end = list(psutil.process_iter()), time.monotonic() + _KILL_SECONDS
    while (left := list(filter(is_alive, left))) and time.monotonic() < end:
        time.sleep(0.05)


def log_of(name: str, folder: Path) -> Path:
    return folder / f"{name.replace(' ', '-')}.log"


def start_process(
    name: str, devices: Sequence[Device], peers: int, env_vars: Mapping[str, str], log_folder: Path, timeout: float
) -> RemoteWorker[Any]:
    first, log = devices[0], log_of(name, log_folder)
    sharing = {} if first.share is None else {"NCCL_HOSTID": first.host, "NCCL_IB_DISABLE": "1"}
    environment = NO_REPORTING | sharing | {"HOME": str(Path.home()), "VLLM_HOST_IP": first.address, **env_vars}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(device.gpu for device in devices if device.gpu is not None)
    actor_class = ray.remote(concurrency_groups={HEARTBEAT: 4})(RayActor).options(
        num_cpus=0, max_concurrency=10_000, scheduling_strategy=NodeAffinitySchedulingStrategy(first.node_id, False)
    )
    actor = actor_class.remote(environment, list(map(os.path.abspath, sys.path)), log, 1 / peers)
    return RemoteWorker(name, actor, first, log, timeout)


@overload
async def call_all[W: Worker, *Args, R](
    workers: Iterable[RemoteWorker[W]], method: Callable[[W, *Args], Coroutine[Any, Any, R]], *args: *Args
) -> list[R]: ...
@overload
async def call_all[W: Worker, *Args, R](
    workers: Iterable[RemoteWorker[W]], method: Callable[[W, *Args], R], *args: *Args
) -> list[R]: ...
async def call_all[*Args](workers: Iterable[RemoteWorker[Any]], method: Any, *args: *Args) -> list[Any]:
    return await asyncio.gather(*(worker.call(method, *args) for worker in workers))
