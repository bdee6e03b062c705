"""On-policy distillation: an updater whose samples go to their teachers first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_rl.algorithms.advantages import Scored
from nemo_rl.algorithms.update import Samples, Updater
from nemo_rl.config import Config
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.losses.distillation import KL, TOKENS, DistillationLoss
from nemo_rl.losses.grpo import GrpoLoss
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.teachers import teachers_of
from nemo_rl.policy.spec import PolicySpec, Teaching
from nemo_rl.tracking.sinks import Metrics


def find_teachers(config: Config, plan: Plan, tokenizer: Tokenizer) -> Teaching | None:
    """Their tokenizers and tensors are checked here, before a worker starts."""
    for own in plan.teachers:  # first, since weights may take hours to come
        tokenizer.require_same_as(own.teacher, own.model.architecture.vocab_size)
    specs = []
    for number, own in enumerate(plan.teachers, start=1):
        settings = own.teacher.config
        with own.teacher.answering():
            files = None if settings.random_init else find_tensors(settings.model_name, own.model)
        # With the run's own seed, a random teacher would be a random policy's twin.
        specs.append(PolicySpec(settings, own.model, own.layout, files, config.grpo.seed + number, False))
    return Teaching(config.on_policy_distillation, tuple(specs)) if specs else None


@dataclass(frozen=True)
class Distiller(Updater):
    recipe: Config

    async def train(self, step: int, scored: Sequence[Scored], age: int, keep_batch: Callable[[], Path]) -> Metrics:
        metrics = await super().train(step, scored, age, keep_batch)
        for name in self._reported:
            total, tokens = (metrics.pop(f"env/{name}/{statistic}", 0) for statistic in (KL, TOKENS))
            metrics |= {f"env/{name}/{KL}": total / tokens} if tokens else {}
        return metrics

    @property
    def _reported(self) -> tuple[str, ...]:
        return tuple(self.recipe.training_environments) if len(self.recipe.data.environments) > 1 else ()

    async def _completed(self, samples: Samples, scored: Sequence[Scored]) -> Samples:
        names, taught = self.recipe.training_environments, dict(samples)
        # A dump names no environment, and is read only by a run with one teacher.
        places = {index: scored[index].prompt.example.env_name for index in samples}
        with self.timer("teacher_logprob_inference"):
            for number, teacher in enumerate(teachers_of(self.recipe)):
                own = {index: samples[index] for index, name in places.items() if name in ("", *teacher.environments)}
                lessons = await self.sharing.policy.consult(number, list(own.values()), self.sampling.temperature)
                for (index, sample), lesson in zip(own.items(), lessons, strict=True):
                    column = {"environment": names.index(places[index]) if places[index] else -1}
                    taught[index] = replace(sample, columns=sample.columns | column, lesson=lesson)
        return taught

    def _objective(self, loss: GrpoLoss) -> GrpoLoss:
        grpo = self.recipe.grpo
        return DistillationLoss(
            **vars(loss),
            distillation=self.recipe.on_policy_distillation,
            advantage_bounds=(grpo.advantage_clip_low, grpo.advantage_clip_high),
            environments=self._reported,
        )
