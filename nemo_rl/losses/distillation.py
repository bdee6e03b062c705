"""The objective of a training update, plus the KL divergence from a teacher. docs/algorithm.md has the formulas.

It also reads the column `environment`, an index into `environments`.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from nemo_rl.config.schema.distillation import DistillationConfig
from nemo_rl.errors import RunError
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
        kl, weighted = scored.teacher_kl.detach(), self.distillation.kl_weight * scored.teacher_kl
        if self.distillation.kl_over == "sampled_token":
            loss, statistics = super().__call__(self._penalised(scored, weighted))
        else:
            loss, statistics = super().__call__(scored)
            loss = loss + (weighted * self.shares(scored)).sum()
        for index, name in enumerate(self.environments):
            in_environment = scored.columns["environment"] == index
            statistics |= {
                f"env/{name}/{KL}": (kl * in_environment).sum(),
                f"env/{name}/{TOKENS}": in_environment.sum(),
            }
        return loss, statistics | {"loss": loss.detach(), KL: kl.sum() / self.tokens}

    def _penalised(self, scored: ScoredTokens, penalty: Tensor) -> ScoredTokens:
        """The reverse KL's gradient is the policy gradient, with each token's log-ratio as a negative advantage."""
        if scored.split and (self.config.sequence_level_importance_ratios or self.config.custom):
            raise RunError(
                "An episode's tree is larger than a micro-batch. With on_policy_distillation.kl_over=sampled_token, "
                "loss_fn.sequence_level_importance_ratios and loss_fn.custom need it whole.\n"
                "  Raise policy.sequence_packing.train_mb_tokens, or set kl_over to top_k."
            )
        advantage = scored.columns["advantage"] - penalty
        if self.advantage_bounds != (None, None):
            advantage = advantage.clamp(*self.advantage_bounds)
        if split := scored.split:  # the other parts' advantages give this one no gradient
            spread = split.columns["advantage"].index_copy(0, split.own, advantage)
            scored = replace(scored, split=replace(split, columns=split.columns | {"advantage": spread}))
        return replace(scored, columns=scored.columns | {"advantage": advantage})
