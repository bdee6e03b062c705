"""A policy rank that also holds its shards of the teachers."""

from nemo_rl.data.packing import DataParallelShard
from nemo_rl.distributed.process_group import Membership
from nemo_rl.losses.interface import Loss
from nemo_rl.policy.spec import PassResult, PolicySpec
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.records.sampling import Sampling


class StudentWorker(PolicyWorker):
    def __init__(self, member: Membership, spec: PolicySpec) -> None:
        super().__init__(member, spec)
        from nemo_rl.policy.distillation.teachers import Teachers  # only now that Megatron is imported

        self._teachers = Teachers(spec, self._trainer.model, member.timeout)

    def teacher_forward(self, data: DataParallelShard, teacher: int, temperature: float) -> PassResult:
        return self._teachers.score(teacher, data.micro_batches(), temperature)

    def forward_backward(
        self, data: DataParallelShard, sampling: Sampling, loss: Loss, is_last: bool = True
    ) -> PassResult:
        with self._teachers.heads_on_device():
            return super().forward_backward(data, sampling, loss, is_last)
