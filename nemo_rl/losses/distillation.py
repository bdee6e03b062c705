"""The objective of a training update, plus the KL divergence from a teacher. docs/algorithm.md has the formulas.

It also reads the column `environment`, an index into `environments`. Over sampled tokens, a split tree that needs the
column `current` also needs `teacher_kl`.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from nemo_rl.config.schema.distillation import DistillationConfig
from nemo_rl.losses.interface import ScoredTokens
from nemo_rl.losses.objective import Objective

KL, TOKENS = "teacher_kl", "taught_tokens"


def divergences(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The forward and the reverse one, between log-probabilities of [tokens, outcomes]."""
    gap = student - teacher
    return -(teacher.exp() * gap).sum(1), (student.exp() * gap).sum(1)


@dataclass(frozen=True, kw_only=True)
class DistillationObjective(Objective):
    distillation: DistillationConfig
    advantage_bounds: tuple[float | None, float | None] = (None, None)
    environments: tuple[str, ...] = ()  # those that get statistics of their own

    @property
    def needs_advantage(self) -> bool:
        return False

    def __call__(self, scored: ScoredTokens) -> tuple[Tensor, dict[str, Tensor]]:
        if not scored.samples:  # a micro-batch that only keeps its rank in step
            return super().__call__(scored)
        assert scored.teacher_kl is not None
        kl = scored.teacher_kl.detach()
        if self.distillation.kl_over == "sampled_token":
            loss, statistics = super().__call__(self._penalised(scored, kl))
        else:
            loss, statistics = super().__call__(scored)
            loss = loss + (self.distillation.kl_weight * scored.teacher_kl * self.shares(scored)).sum()
        for index, name in enumerate(self.environments):
            in_environment = scored.columns["environment"] == index
            statistics |= {
                f"env/{name}/{KL}": (kl * in_environment).sum(),
                f"env/{name}/{TOKENS}": in_environment.sum(),
            }
        return loss, statistics | {"loss": loss.detach(), KL: kl.sum() / self.tokens}

    def _penalised(self, scored: ScoredTokens, kl: Tensor) -> ScoredTokens:
        """The reverse KL's gradient is the policy gradient, with each token's log-ratio as a negative advantage."""

        def penalised(columns: dict[str, Tensor], kl: Tensor) -> dict[str, Tensor]:
            advantage = columns["advantage"] - self.distillation.kl_weight * kl
            if self.advantage_bounds != (None, None):
                advantage = advantage.clamp(*self.advantage_bounds)
            return columns | {"advantage": advantage}

        if (split := scored.split) and self.needs_whole_samples:
            split = replace(split, columns=penalised(split.columns, split.columns[KL].index_copy(0, split.own, kl)))
        return replace(scored, columns=penalised(scored.columns, kl), split=split)
