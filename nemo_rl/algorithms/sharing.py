"""Colocated workers take turns with the devices, and give up as much of their memory as the plan asks for."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from nemo_rl.errors import RunError
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.group import Engines
from nemo_rl.planning.memory import FULL_OFFLOAD, Memory, Offload
from nemo_rl.policy.group import Policy

logger = logging.getLogger(__name__)

_COLOCATED = "policy.generation.colocated"


@dataclass(frozen=True)
class DeviceSharing:
    policy: Policy
    engines: Engines
    offload: Offload = Offload()  # noqa: RUF009

    @classmethod
    async def start(
        cls,
        start_policy: Callable[[], Awaitable[Policy]],
        start_engines: Callable[[EngineSpec], Awaitable[Engines]],
        spec: EngineSpec,
        memory: Memory,
    ) -> "DeviceSharing":
        offload, limits = memory.offload, memory.engine.limits if spec.on_gpus else None
        starting = asyncio.ensure_future(start_engines(replace(spec, limits=limits, offload=offload.engine)))
        if spec.on_gpus and offload.engine:
            logger.info("Sharing the GPUs: %s.", offload.summary())
            if offload.makes_room or (limits and not limits.cache_bytes):  # vLLM then measures the free memory
                await (await starting).make_room()
        return cls(*await asyncio.gather(start_policy(), starting), offload)

    async def give_to_policy(self) -> None:
        await self.engines.make_room()
        if self.offload.moves_policy:
            await self.policy.reload()

    async def share_for_refit(self) -> None:
        """A refit needs only the policy's weights, which are copied to the host meanwhile if they are to leave."""
        await self.engines.hold()
        if self.offload.makes_room:
            await self.policy.offload(self.offload, for_refit=True)

    async def vacate(self) -> None:
        if self.offload.makes_room:
            await self.policy.offload(self.offload, for_refit=False)

    async def give_to_engines(self) -> None:
        if self.offload.weights:
            await self.vacate()
        await self.engines.wake()

    def explain(self, error: RunError) -> None:
        """Adds the remedy, if the plan may have left too much on the GPU."""
        if "out of memory" in str(error) and self.offload.engine and self.offload != FULL_OFFLOAD:
            remedy = f"{_COLOCATED}.offload_policy=true and {_COLOCATED}.offload_engine=everything"
            error.args = (f"{error}\n  Policy and engine kept memory during each other's turn: try {remedy}.",)
