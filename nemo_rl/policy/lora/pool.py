"""The driver's handle on many adapters on one policy. A call that raises UserError has changed no adapter."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.checkpointing.tensors import RankFile
from nemo_rl.distributed.workers import RemoteWorker
from nemo_rl.errors import UserError
from nemo_rl.policy.group import Policy
from nemo_rl.policy.lora.pool_worker import AdamSettings, PooledAdapter, PoolWorker


@dataclass(frozen=True)
class Pool:
    policy: Policy  # the policy's passes and refits use the adapter that was installed last

    async def create(self, adapter: PooledAdapter, seed: int) -> None:
        await self._add(PoolWorker.create_adapter, adapter, seed)

    async def read(self, adapter: PooledAdapter, folder: Path, with_optimizer: bool) -> None:
        await self._add(PoolWorker.read_adapter, adapter, folder, with_optimizer)

    async def copy(self, adapter: PooledAdapter, source: PooledAdapter) -> None:
        await self._call(PoolWorker.fetch_adapter, source)
        await self._add(PoolWorker.copy_adapter, adapter, source)

    async def drop(self, adapter: PooledAdapter) -> None:
        """Dropping needs neither a collective nor the device, so it may come between any other calls."""
        await self._call(PoolWorker.drop_adapter, adapter)

    async def install(self, adapter: PooledAdapter | None) -> None:
        """Makes the policy compute with `adapter`, or with the base model alone if that is None."""
        if adapter:
            await self._call(PoolWorker.fetch_adapter, adapter)
        await self._call(PoolWorker.install_adapter, adapter)

    async def keep_gradient(self, adapter: PooledAdapter) -> bool:
        """Adds the latest backward pass's gradient to the adapter's, if it is finite. Returns whether it was."""
        return (await self._call(PoolWorker.keep_gradient, adapter))[0]

    async def update(self, adapter: PooledAdapter, adam: AdamSettings, earlier_updates: int) -> float:
        """Clips, updates and clears, and returns the gradient's norm. If that is not finite, it only clears."""
        await self._call(PoolWorker.fetch_adapter, adapter)
        return (await self._call(PoolWorker.update_adapter, adapter, adam, earlier_updates))[0]

    async def write(self, adapter: PooledAdapter, folder: Path, with_optimizer: bool) -> list[RankFile]:
        await self._call(PoolWorker.fetch_adapter, adapter)
        by_rank = await self._call(PoolWorker.write_adapter, adapter, folder, with_optimizer)
        return [block for blocks in by_rank for block in blocks]

    async def _add[*Args](
        self, method: Callable[[PoolWorker, PooledAdapter, *Args], None], adapter: PooledAdapter, *args: *Args
    ) -> None:
        try:
            await self._call(method, adapter, *args)
        except UserError:
            await self.drop(adapter)
            raise

    async def _call[*Args, R](self, method: Callable[[PoolWorker, *Args], R], *args: *Args) -> list[R]:
        """Raises only once all ranks have ended. A file may fail one rank, so no call mixes files and collectives."""

        async def attempt(worker: RemoteWorker[PoolWorker]) -> Any:
            try:
                return await worker.call(method, *args)
            except UserError as error:
                return error

        answers = await asyncio.gather(*map(attempt, self.policy.workers))
        if error := next((answer for answer in answers if isinstance(answer, UserError)), None):
            raise error
        return answers
