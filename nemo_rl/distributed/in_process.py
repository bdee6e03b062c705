"""Workers in the driver's process, for `cluster.in_process`. No call has a time limit, so a debugger can wait."""

import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nemo_rl.distributed.actor import Actor, Worker, keep_freed_memory
from nemo_rl.distributed.placement import Device
from nemo_rl.distributed.workers import RemoteWorker


class LocalWorker[W: Worker](RemoteWorker[W]):
    def __init__(self, name: str, device: Device, log: Path) -> None:
        keep_freed_memory()
        warnings.filterwarnings("ignore", module="megatron|torch")  # about their own calls, and not the user's
        super().__init__(name, Actor(log), device, log, timeout=0)

    async def check_heartbeats(self, timeout: float) -> None:
        """This worker lives as long as the driver does."""

    async def _send(self, method: Callable[..., Any], *args: Any) -> Any:
        """Arguments and results are copied, as Ray copies them, so that the two kinds of run behave alike."""
        return _copy(await method(self._actor, *_copy(args)))

    async def _result(self, reference: Any, doing: str, timeout: float | None) -> Any:
        return await super()._result(reference, doing, None)

    async def _kill(self) -> None:
        """The worker has no process of its own."""


def _copy(value: Any) -> Any:
    return pickle.loads(pickle.dumps(value, 5))
