"""Many adapters on one policy, as the driver sees them. Calls that raise UserError have changed no adapter."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.checkpointing.tensors import Written
from nemo_rl.distributed.workers import RemoteWorker
from nemo_rl.errors import UserError
from nemo_rl.policy.group import Policy
from nemo_rl.policy.lora.pool_worker import Adam, Pooled, PoolWorker


@dataclass(frozen=True)
class Pool:
    policy: Policy  # its passes and refits use the adapter that was installed last

    async def create(self, adapter: Pooled, seed: int) -> None:
        await self._add(PoolWorker.create_adapter, adapter, seed)

    async def read(self, adapter: Pooled, folder: Path, with_optimizer: bool) -> None:
        await self._add(PoolWorker.read_adapter, adapter, folder, with_optimizer)

    async def copy(self, adapter: Pooled, source: Pooled) -> None:
        await self._call(PoolWorker.fetch_adapter, source)
        await self._add(PoolWorker.copy_adapter, adapter, source)

    async def drop(self, adapter: Pooled) -> None:
        """It needs neither a collective nor the device, so it may come between any other calls."""
        await self._call(PoolWorker.drop_adapter, adapter)

    async def install(self, adapter: Pooled | None) -> None:
        """None is the base alone."""
        if adapter:
            await self._call(PoolWorker.fetch_adapter, adapter)
        await self._call(PoolWorker.install_adapter, adapter)

    async def keep_gradient(self, adapter: Pooled) -> bool:
        """Adds that of the latest backward pass to the adapter's, if it is finite."""
        return bool((await self._call(PoolWorker.keep_gradient, adapter))[0])

    async def update(self, adapter: Pooled, adam: Adam, earlier_updates: int) -> float:
        """Clips, updates and clears. The result is the gradient's norm; unless that is finite, it only clears."""
        await self._call(PoolWorker.fetch_adapter, adapter)
        return float((await self._call(PoolWorker.update_adapter, adapter, adam, earlier_updates))[0])

    async def write(self, adapter: Pooled, folder: Path, with_optimizer: bool) -> list[Written]:
        await self._call(PoolWorker.fetch_adapter, adapter)
        return [
            block
            for own in await self._call(PoolWorker.write_adapter, adapter, folder, with_optimizer)
            for block in own
        ]

    async def _add[*Args](
        self, method: Callable[[PoolWorker, Pooled, *Args], None], adapter: Pooled, *args: *Args
    ) -> None:
        try:
            await self._call(method, adapter, *args)
        except UserError:
            await self.drop(adapter)
            raise

    async def _call[*Args, R](self, method: Callable[[PoolWorker, *Args], R], *args: *Args) -> list[R]:
        """A file may fail one rank alone. So files are kept out of calls with a collective, and all ranks end first."""

        async def attempt(worker: RemoteWorker[PoolWorker]) -> Any:
            try:
                return await worker.call(method, *args)
            except UserError as error:
                return error

        answers = await asyncio.gather(*map(attempt, self.policy.workers))
        if error := next((answer for answer in answers if isinstance(answer, UserError)), None):
            raise error
        return answers
