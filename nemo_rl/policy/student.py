"""A policy rank that also holds its part of the teachers."""

from nemo_rl.data.packing import Share
from nemo_rl.losses.interface import Loss
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.spec import PassResult, PolicySpec
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.records.sampling import Sampling
from nemo_rl.refit.source import Membership

import_megatron()

from nemo_rl.policy.faculty import Faculty  # noqa: E402


class StudentWorker(PolicyWorker):
    def __init__(self, member: Membership, spec: PolicySpec) -> None:
        super().__init__(member, spec)
        self._faculty = Faculty(spec, self._trainer.model, self.timeout)

    def consult(self, share: Share, teacher: int, temperature: float) -> PassResult:
        return self._faculty.score(teacher, share.micro_batches(), temperature)

    def forward_backward(self, share: Share, sampling: Sampling, loss: Loss) -> PassResult:
        with self._faculty.attending():
            return super().forward_backward(share, sampling, loss)
