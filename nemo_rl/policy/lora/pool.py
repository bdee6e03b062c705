"""The driver's handle on many adapters on one policy. A call that raises UserError has changed no adapter."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.checkpointing.tensors import RankFile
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
        await self.policy.call_to_the_end(PoolWorker.fetch_adapter, source)
        await self._add(PoolWorker.copy_adapter, adapter, source)

    async def drop(self, adapter: PooledAdapter) -> None:
        """Dropping needs neither a collective nor the device, so it may come between any other calls."""
        await self.policy.call_to_the_end(PoolWorker.drop_adapter, adapter)

    async def install(self, adapter: PooledAdapter | None) -> None:
        """Makes the policy compute with `adapter`, or with the base model alone if that is None."""
        if adapter:
            await self.policy.call_to_the_end(PoolWorker.fetch_adapter, adapter)
        await self.policy.call_to_the_end(PoolWorker.install_adapter, adapter)

    async def keep_gradient(self, adapter: PooledAdapter) -> bool:
        """Adds the latest backward pass's gradient to the adapter's, if it is finite. Returns whether it was."""
        return (await self.policy.call_to_the_end(PoolWorker.keep_gradient, adapter))[0]

    async def update(self, adapter: PooledAdapter, adam: AdamSettings, earlier_updates: int) -> float:
        """Clips, updates and clears, and returns the gradient's norm. If that is not finite, it only clears."""
        await self.policy.call_to_the_end(PoolWorker.fetch_adapter, adapter)
        return (await self.policy.call_to_the_end(PoolWorker.update_adapter, adapter, adam, earlier_updates))[0]

    async def write(self, adapter: PooledAdapter, folder: Path, with_optimizer: bool) -> list[RankFile]:
        await self.policy.call_to_the_end(PoolWorker.fetch_adapter, adapter)
        by_rank = await self.policy.call_to_the_end(PoolWorker.write_adapter, adapter, folder, with_optimizer)
        return [block for blocks in by_rank for block in blocks]

    async def _add[*Args](
        self, method: Callable[[PoolWorker, PooledAdapter, *Args], None], adapter: PooledAdapter, *args: *Args
    ) -> None:
        try:
            await self.policy.call_to_the_end(method, adapter, *args)
        except UserError:
            await self.drop(adapter)
            raise
