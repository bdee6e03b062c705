"""The policy and the engines. When colocated, they take turns with the devices and offload what the plan says."""

from dataclasses import dataclass

from nemo_rl.errors import RunError
from nemo_rl.generation.group import Engines, Question
from nemo_rl.planning.memory import FULL_OFFLOAD, Offload
from nemo_rl.policy.group import Policy

_COLOCATED = "policy.generation.colocated"


@dataclass(frozen=True)
class WorkerGroups:
    policy: Policy
    engines: Engines
    offload: Offload = Offload()  # noqa: RUF009

    async def give_to_policy(self) -> None:
        await self.engines.make_room()
        if self.offload.moves_policy:
            await self.policy.reload()

    async def share_for_refit(self) -> None:
        """A refit needs only the policy's weights, which are copied to the host meanwhile if they are to leave."""
        await self.engines.hold()
        if self.offload.policy_frees_memory:
            await self.policy.offload(self.offload, for_refit=True)

    async def offload_policy(self) -> None:
        if self.offload.policy_frees_memory:
            await self.policy.offload(self.offload, for_refit=False)

    async def give_to_engines(self, question: Question | None = None) -> None:
        await self.offload_policy()  # even if its weights stay, since a refit leaves memory in torch's cache
        await self.engines.wake(question)

    def explain(self, error: RunError) -> None:
        """Adds the remedy, if the plan may have left too much on the GPU."""
        if "out of memory" in str(error) and self.offload.engine and self.offload != FULL_OFFLOAD:
            remedy = f"{_COLOCATED}.offload_policy=true and {_COLOCATED}.offload_engine=everything"
            error.args = (f"{error}\n  Policy and engine kept memory during each other's turn: try {remedy}.",)
