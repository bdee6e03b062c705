"""Workers as the driver sees them. Every wait has a time limit, and every failure has a name."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl.distributed.host import Failure, Host
from nemo_rl.distributed.network import NO_REPORTING
from nemo_rl.distributed.placement import Device
from nemo_rl.errors import RunError

_LOG_LINES = 6


class RemoteWorker:
    def __init__(self, name: str, actor: Any, device: Device, log: Path, timeout: float) -> None:
        self.name, self.node, self.address = name, device.node, device.address
        self._actor, self._log, self._timeout = actor, log, timeout

    async def free_port(self) -> int:
        port: int = await self._result(self._actor.free_port.remote(self.address), "starting", self._timeout)
        return port

    async def build(self, worker_class: str, *args: Any) -> None:
        await self._result(self._actor.build.remote(worker_class, *args), "starting", self._timeout)

    async def call(self, method: str, *args: Any) -> Any:
        return await self._result(self._actor.call.remote(method, *args), f"in {method}", self._timeout)

    async def watch(self) -> None:
        await self._result(self._actor.call.remote("watch"), "in the background", None)

    def end(self) -> None:
        ray.kill(self._actor)

    async def _result(self, reference: Any, doing: str, timeout: float | None) -> Any:
        try:
            result = await asyncio.wait_for(reference, timeout)
        except TimeoutError:
            raise self._error(f"gave no answer {doing} within cluster.timeout_s = {timeout:g}.") from None
        except ray.exceptions.RayError as error:
            raise self._error(f"died: {_cause_of_death(str(error))}{self._last_words()}") from None
        if isinstance(result, Failure):
            raise self._error(f"failed {doing}: {result.error}") if isinstance(result.error, RunError) else result.error
        return result

    def _error(self, what: str) -> RunError:
        return RunError(f"{self.name} on {self.node} {what}\n  Its log is {self._log}")

    def _last_words(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:] if self._log.exists() else []
        return "".join(f"\n  | {line[:200]}" for line in lines)


def _cause_of_death(report: str) -> str:
    if "connection error code 2" in report or "SIGKILL" in report:
        return "its process ended without warning (killed, out of memory, or crashed)."
    if "node has died" in report or "node was terminated" in report:
        return "its node, or Ray on that node, went down."
    return report.strip().splitlines()[-1][:500]


def start_process(
    name: str, devices: Sequence[Device], peers: int, env_vars: Mapping[str, str], log_folder: Path, timeout: float
) -> RemoteWorker:
    first, log = devices[0], log_folder / f"{name.replace(' ', '-')}.log"
    environment = NO_REPORTING | {"HOME": str(Path.home()), "VLLM_HOST_IP": first.address, **env_vars}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(device.gpu for device in devices if device.gpu is not None)
    host = ray.remote(Host).options(
        num_cpus=0, max_concurrency=10_000, scheduling_strategy=NodeAffinitySchedulingStrategy(first.node_id, False)
    )
    actor = host.remote(environment, list(map(os.path.abspath, sys.path)), log, 1 / peers)
    return RemoteWorker(name, actor, first, log, timeout)


class Supervisor:
    """Starts workers, and fails as soon as any of them dies, busy or idle."""

    def __init__(self, log_folder: Path, timeout: float) -> None:
        self.log_folder, self.timeout = log_folder.resolve(), timeout
        self._watchers: list[asyncio.Task[None]] = []

    def spawn(self, name: str, devices: Sequence[Device], peers: int, env_vars: Mapping[str, str]) -> RemoteWorker:
        """A process that sees `devices`, which are on one node. It shares that node's cores among `peers`."""
        worker = start_process(name, devices, peers, env_vars, self.log_folder, self.timeout)
        self._watchers.append(asyncio.create_task(self._watch(worker)))
        return worker

    async def supervise[Result](self, work: Callable[["Supervisor"], Awaitable[Result]]) -> Result:
        self._death: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        task: asyncio.Future[Any] = asyncio.ensure_future(work(self))
        try:
            await asyncio.wait([task, self._death], return_when=asyncio.FIRST_COMPLETED)
            if task.done() and isinstance(task.exception(), RunError):
                # A rank's collective fails when its peer dies; the death is the better explanation.
                await asyncio.wait([self._death], timeout=1)
            if self._death.done():
                self._death.result()
            return task.result()
        finally:
            for pending in (task, *self._watchers):
                pending.cancel()
            await asyncio.gather(task, *self._watchers, return_exceptions=True)

    async def _watch(self, worker: RemoteWorker) -> None:
        try:
            await worker.watch()
        except RunError as error:
            if not self._death.done():
                self._death.set_exception(error)


async def call_all(workers: Iterable[RemoteWorker], method: str, *args: Any) -> list[Any]:
    return await asyncio.gather(*(worker.call(method, *args) for worker in workers))
