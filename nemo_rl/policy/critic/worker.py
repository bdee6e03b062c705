"""A policy rank that also holds its shard of the critic."""

import asyncio
from pathlib import Path

import torch

from nemo_rl.checkpointing.tensors import Piece, RankFile, StoredTensors
from nemo_rl.data.packing import DataParallelShard
from nemo_rl.distributed.process_group import Membership
from nemo_rl.losses.interface import Loss
from nemo_rl.planning.memory import Offload
from nemo_rl.policy.critic.spec import ActorCriticSpec
from nemo_rl.policy.spec import PassResult, Update
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.records.sampling import Sampling

_UPDATES = "optimizer.updates"  # a stored tensor: the critic's count differs from the policy's in training_info.json


class ActorCriticWorker(PolicyWorker):
    def __init__(self, member: Membership, spec: ActorCriticSpec) -> None:
        super().__init__(member, spec)
        from nemo_rl.policy.critic.trainers import build_critic  # only now that Megatron is imported

        self._critic = build_critic(spec, self._trainer, member.timeout)
        self._critic_spec = spec.critic

    def before_call(self, method: str) -> None:
        super().before_call(method)
        if method not in ("critic_forward", "critic_forward_backward"):
            self._critic.optimizer.wait_for_weights()

    def critic_forward(self, data: DataParallelShard) -> PassResult:
        with self._critic.active():
            return self._critic.forward(data.micro_batches(), Sampling())

    def critic_forward_backward(self, data: DataParallelShard, loss: Loss) -> PassResult:
        with self._critic.active():
            return PassResult(
                statistics=self._critic.forward_backward(
                    data.micro_batches(), Sampling(), loss, is_last=True
                ).statistics
            )

    def critic_step(self, training_step: int) -> Update:
        with self._critic.active():
            return self._critic.step(training_step, waits=False)

    def offload(self, offload: Offload, for_refit: bool) -> None:
        self._critic.offload(offload)  # a refit does not need the critic's weights
        super().offload(offload, for_refit)

    def reload(self) -> None:
        super().reload()
        self._critic.reload()

    def start_critic_save(self, folder: Path, with_optimizer: bool) -> None:
        from nemo_rl.policy.checkpoint import start_save

        count = Piece(_UPDATES, (1,), (0,), torch.tensor([self._critic.optimizer.updates * with_optimizer]))
        untrained = [*self._critic.base_fingerprint(), *[count] * (self.member.rank == 0)]
        with self._critic.active():
            self._saving_critic = start_save(self._critic, self._critic_spec, folder, with_optimizer, untrained)

    async def finish_critic_save(self) -> list[RankFile]:
        return await asyncio.wrap_future(self._saving_critic)

    def load_critic(self, folder: Path, with_optimizer: bool) -> None:
        from nemo_rl.policy.checkpoint import restore

        updates = int(StoredTensors(folder, {_UPDATES}).read(_UPDATES)) * with_optimizer
        with self._critic.active():
            restore(self._critic, self._critic_spec, folder, updates, with_optimizer)
