"""The critic, as the driver sees it. Its ranks are the policy's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nemo_rl.checkpointing.tensors import RankFile
from nemo_rl.distributed.workers import call_all
from nemo_rl.losses.interface import Loss
from nemo_rl.policy.critic.spec import ActorCriticSpec
from nemo_rl.policy.critic.worker import ActorCriticWorker
from nemo_rl.policy.group import Policy
from nemo_rl.policy.spec import Update
from nemo_rl.records.replay import NO_REPLAY
from nemo_rl.records.trajectory import Floats, Sample


class Critic:
    def __init__(self, policy: Policy) -> None:
        assert isinstance(policy.spec, ActorCriticSpec)
        self._policy, self._spec = policy, policy.spec.critic

    async def values(self, samples: Sequence[Sample]) -> list[Floats]:
        """For each label, the value of the tokens before it."""
        result = await self._policy.run_pass(self._spec, _plain(samples), False, ActorCriticWorker.critic_forward)
        return [result.logprobs[index] for index in range(len(samples))]

    async def forward_backward(self, samples: Sequence[Sample], loss: Loss) -> dict[str, float]:
        """Gradients accumulate until `step`. The result is the loss's statistics."""
        plain = _plain(samples, "returns", "old_values")
        result = await self._policy.run_pass(self._spec, plain, True, ActorCriticWorker.critic_forward_backward, loss)
        return result.statistics

    async def step(self, training_step: int) -> Update:
        return (await call_all(self._policy.workers, ActorCriticWorker.critic_step, training_step))[0]

    async def start_save(self, folder: Path, with_optimizer: bool) -> None:
        """Training may go on once this returns."""
        folder.mkdir(parents=True, exist_ok=True)
        await call_all(self._policy.workers, ActorCriticWorker.start_critic_save, folder, with_optimizer)

    async def finish_save(self) -> list[RankFile]:
        by_rank = await call_all(self._policy.workers, ActorCriticWorker.finish_critic_save)
        return [file for files in by_rank for file in files]

    async def load(self, folder: Path, with_optimizer: bool) -> None:
        await self._policy.call_to_the_end(ActorCriticWorker.load_critic, folder, with_optimizer)


def _plain(samples: Sequence[Sample], *columns: str) -> list[Sample]:
    """The critic makes its own choices."""
    return [replace(s, replay=NO_REPLAY, columns={name: s.columns[name] for name in columns}) for s in samples]
