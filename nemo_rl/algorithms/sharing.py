"""Colocated workers take turns with the devices' memory."""

from dataclasses import dataclass

from nemo_rl.generation.group import Engines
from nemo_rl.policy.group import Policy


@dataclass(frozen=True)
class DeviceSharing:
    policy: Policy
    engines: Engines
    offloads_policy: bool

    async def give_to_policy(self) -> None:
        await self.engines.make_room()
        if self.offloads_policy:
            await self.policy.reload()

    async def share_for_refit(self) -> None:
        """A refit needs only the policy's weights."""
        await self.engines.hold()
        if self.offloads_policy:
            await self.policy.offload(weights_too=False)

    async def vacate(self) -> None:
        if self.offloads_policy:
            await self.policy.offload(weights_too=True)

    async def give_to_engines(self) -> None:
        await self.vacate()
        await self.engines.wake()
