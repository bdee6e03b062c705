"""A worker as the driver sees it. Every wait has a time limit, and every failure has a name."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl.config.secrets import concealed
from nemo_rl.distributed.host import ASIDE, Failure, Host, Whereabouts, kill_group
from nemo_rl.distributed.network import NO_REPORTING
from nemo_rl.distributed.placement import Device
from nemo_rl.errors import RunError, WorkerLost

_LOG_LINES = 6
_ANSWER_SECONDS, _KILL_SECONDS, _LONGEST_PAUSE = 5, 60, 10


class RemoteWorker:
    def __init__(self, name: str, actor: Any, device: Device, log: Path, timeout: float) -> None:
        self.name, self.node, self.address = name, device.node, device.address
        self._actor, self._device, self._log, self._timeout = actor, device, log, timeout
        self._pid: int | None = None
        self._ending: asyncio.Task[None] | None = None
        self.loss: RunError | None = None  # why it is gone, or going
        self.on_loss: Callable[[RunError], None] = lambda error: None
        self.describe_hang: Callable[[], Awaitable[str]] | None = None

    async def free_port(self) -> int:
        port: int = await self._result(self._actor.free_port.remote(self.address), "starting", self._timeout)
        return port

    async def build(self, worker_class: str, *args: Any) -> None:
        await self._result(self._actor.build.remote(worker_class, *args), "starting", self._timeout)

    async def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        return await self._result(self._actor.call.remote(method, *args), f"in {method}", timeout or self._timeout)

    async def watch(self) -> None:
        await self._result(self._actor.call.remote("watch"), "in the background", None)

    async def listen(self, patience: float) -> None:
        """To its heartbeat, from the moment that its process is up."""
        self._pid = await self._result(self._actor.pid.remote(), "starting", self._timeout)
        while True:
            await asyncio.sleep(min(patience / 4, _LONGEST_PAUSE))
            await self._result(self._actor.pid.remote(), "to a heartbeat", patience)

    async def whereabouts(self) -> Whereabouts | None:
        with contextlib.suppress(TimeoutError):
            try:
                found: Whereabouts = await asyncio.wait_for(self._actor.whereabouts.remote(), _ANSWER_SECONDS)
                return found
            except ray.exceptions.RayError as error:
                self._lose(self._death(error))
        return None

    async def end(self) -> None:
        """Once this returns, its memory is free."""
        self.loss = self.loss or WorkerLost(f"{self.name} was ended.")
        self._ending = self._ending or asyncio.create_task(self._kill())
        await asyncio.shield(self._ending)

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
            others = await self.describe_hang() if self.describe_hang and not self.loss else ""
            cause = f"gave no answer {doing} within cluster.{key} = {timeout:g}.{others}"
            raise self._lose(WorkerLost(self._about(cause))) from None
        except ray.exceptions.RayError as error:
            raise self._lose(self._death(error)) from None
        if not isinstance(result, Failure):
            return result
        if not isinstance(result.error, RunError):
            raise result.error
        message = self._about(f"failed {doing}: {result.error}")
        raise self._lose(WorkerLost(message)) if isinstance(result.error, WorkerLost) else RunError(message)

    def _lose(self, error: RunError) -> RunError:
        """The first cause stands. A copy is raised, since a traceback would keep every caller's data alive."""
        if self.loss is None:
            self.loss = error
            self.on_loss(error)
        return type(self.loss)(*self.loss.args)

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
    def is_alive(process: psutil.Process) -> bool:
        try:
            is_gone = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
            return os.getpgid(process.pid) == group and not is_gone
        except (psutil.Error, ProcessLookupError):
            return False

    kill_group(group)
    left, end = list(psutil.process_iter()), time.monotonic() + _KILL_SECONDS
    while (left := list(filter(is_alive, left))) and time.monotonic() < end:
        time.sleep(0.05)


def start_process(
    name: str, devices: Sequence[Device], peers: int, env_vars: Mapping[str, str], log_folder: Path, timeout: float
) -> RemoteWorker:
    first, log = devices[0], log_folder / f"{name.replace(' ', '-')}.log"
    sharing = {} if first.share is None else {"NCCL_HOSTID": first.host, "NCCL_IB_DISABLE": "1"}
    environment = NO_REPORTING | sharing | {"HOME": str(Path.home()), "VLLM_HOST_IP": first.address, **env_vars}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(device.gpu for device in devices if device.gpu is not None)
    host = ray.remote(concurrency_groups={ASIDE: 4})(Host).options(
        num_cpus=0, max_concurrency=10_000, scheduling_strategy=NodeAffinitySchedulingStrategy(first.node_id, False)
    )
    actor = host.remote(environment, list(map(os.path.abspath, sys.path)), log, 1 / peers)
    return RemoteWorker(name, actor, first, log, timeout)


async def call_all(workers: Iterable[RemoteWorker], method: str, *args: Any, timeout: float | None = None) -> list[Any]:
    return await asyncio.gather(*(worker.call(method, *args, timeout=timeout) for worker in workers))
