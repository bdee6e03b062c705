"""Many adapters on one policy, as the driver sees them. Calls that raise UserError have changed no adapter."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.checkpointing.tensors import Written
from nemo_rl.distributed.placement import Device
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.errors import UserError
from nemo_rl.models.lora import Lora
from nemo_rl.policy.group import Policy, start_ranks
from nemo_rl.policy.shelves import Room
from nemo_rl.policy.spec import PolicySpec

WORKER = "nemo_rl.policy.pool_worker:PoolWorker"


@dataclass(frozen=True)
class Pooled:
    """An adapter in the pool."""

    name: str
    lora: Lora
    is_trained: bool = True  # otherwise it has only weights


@dataclass(frozen=True)
class Adam:
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    clip: float  # 0: none


async def start_pooled_policy(
    supervisor: Supervisor, spec: PolicySpec, room: Room, devices: Sequence[Device], peers: int
) -> Policy:
    env_vars = spec.config.megatron_cfg.env_vars or {}
    workers, store = await start_ranks(supervisor, "policy rank", WORKER, (spec, room), devices, peers, env_vars)
    return Policy(workers, spec, store, await workers[0].call("device_name"))


@dataclass(frozen=True)
class Pool:
    policy: Policy  # its passes and refits use the adapter that was installed last

    async def create(self, adapter: Pooled, seed: int) -> None:
        await self._add("create_adapter", adapter, seed)

    async def read(self, adapter: Pooled, folder: Path, with_optimizer: bool) -> None:
        await self._add("read_adapter", adapter, folder, with_optimizer)

    async def copy(self, adapter: Pooled, source: Pooled) -> None:
        await self._call("fetch_adapter", source)
        await self._add("copy_adapter", adapter, source)

    async def drop(self, adapter: Pooled) -> None:
        """It needs neither a collective nor the device, so it may come between any other calls."""
        await self._call("drop_adapter", adapter)

    async def install(self, adapter: Pooled | None) -> None:
        """None is the base alone."""
        if adapter:
            await self._call("fetch_adapter", adapter)
        await self._call("install_adapter", adapter)

    async def keep_gradient(self, adapter: Pooled) -> bool:
        """Adds that of the latest backward pass to the adapter's, if it is finite."""
        return bool((await self._call("keep_gradient", adapter))[0])

    async def update(self, adapter: Pooled, adam: Adam, earlier_updates: int) -> float:
        """Clips, updates and clears. The result is the gradient's norm; unless that is finite, it only clears."""
        await self._call("fetch_adapter", adapter)
        return float((await self._call("update_adapter", adapter, adam, earlier_updates))[0])

    async def write(self, adapter: Pooled, folder: Path, with_optimizer: bool) -> list[Written]:
        await self._call("fetch_adapter", adapter)
        return [block for own in await self._call("write_adapter", adapter, folder, with_optimizer) for block in own]

    async def _add(self, method: str, adapter: Pooled, *args: Any) -> None:
        try:
            await self._call(method, adapter, *args)
        except UserError:
            await self.drop(adapter)
            raise

    async def _call(self, method: str, *args: Any) -> list[Any]:
        """A file may fail one rank alone. So files are kept out of calls with a collective, and all ranks end first."""

        async def attempt(worker: Any) -> Any:
            try:
                return await worker.call(method, *args)
            except UserError as error:
                return error

        answers = await asyncio.gather(*map(attempt, self.policy.workers))
        if error := next((answer for answer in answers if isinstance(answer, UserError)), None):
            raise error
        return answers
