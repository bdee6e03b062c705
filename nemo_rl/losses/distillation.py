"""GRPO's loss with the KL divergence from a teacher. docs/distillation.md has the formulas.

Beside GRPO's columns it reads `environment`, an index into `environments`.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from nemo_rl.config.schema.distillation import DistillationConfig
from nemo_rl.losses.grpo import GrpoLoss
from nemo_rl.losses.interface import Targets

KL, TOKENS = "teacher_kl", "taught_tokens"


def divergences(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The forward and the reverse one, between log-probabilities of [targets, outcomes]."""
    gap = student - teacher
    return -(teacher.exp() * gap).sum(1), (student.exp() * gap).sum(1)


@dataclass(frozen=True, kw_only=True)
class DistillationLoss(GrpoLoss):
    distillation: DistillationConfig
    advantage_bounds: tuple[float | None, float | None] = (None, None)
    environments: tuple[str, ...] = ()  # those that get statistics of their own

    @property
    def needs_advantage(self) -> bool:
        return False

    def __call__(self, targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
        if not targets.samples:  # a micro-batch that only keeps its rank in step
            return super().__call__(targets)
        assert targets.teacher_kl is not None
        kl, weighted = targets.teacher_kl.detach(), self.distillation.kl_weight * targets.teacher_kl
        if self.distillation.kl_over == "sampled_token":
            loss, statistics = super().__call__(self._penalised(targets, weighted))
        else:
            loss, statistics = super().__call__(targets)
            loss = loss + (weighted * self.shares(targets)).sum()
        for index, name in enumerate(self.environments):
            own = targets.columns["environment"] == index
            statistics |= {f"env/{name}/{KL}": (kl * own).sum(), f"env/{name}/{TOKENS}": own.sum()}
        return loss, statistics | {"loss": loss.detach(), KL: kl.sum() / self.tokens}

    def _penalised(self, targets: Targets, penalty: Tensor) -> Targets:
        """The reverse KL's gradient is the policy gradient, with each token's log-ratio as a negative advantage."""
        advantage = targets.columns["advantage"] - penalty
        if self.advantage_bounds != (None, None):
            advantage = advantage.clamp(*self.advantage_bounds)
        return replace(targets, columns=targets.columns | {"advantage": advantage})
