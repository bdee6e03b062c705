"""On-policy distillation: an updater whose samples go to their teachers first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nemo_rl.algorithms.advantages import ScoredSample
from nemo_rl.algorithms.update import Samples, Updater
from nemo_rl.config import Config
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.losses.distillation import KL, TOKENS, DistillationObjective
from nemo_rl.losses.objective import Objective
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.teachers import teachers_of
from nemo_rl.policy.spec import DistillationSpec, PolicySpec
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Floats, Sample
from nemo_rl.tracking.metrics import Metrics


def find_teachers(config: Config, plan: Plan, tokenizer: Tokenizer) -> DistillationSpec | None:
    """Checks the teachers' tokenizers and tensors before a worker starts."""
    for planned in plan.teachers:  # first, since weights may take hours to come
        tokenizer.require_same_as(planned.teacher, planned.model.architecture.vocab_size)
    specs = []
    for number, planned in enumerate(plan.teachers, start=1):
        settings = planned.teacher.config
        with planned.teacher.naming_its_keys():
            files = None if settings.random_init else find_tensors(settings.model_name, planned.model)
        # With the run's own seed, a random teacher would be a random policy's twin.
        specs.append(PolicySpec(settings, planned.model, planned.layout, files, config.online.seed + number, False))
    return DistillationSpec(config.on_policy_distillation, tuple(specs)) if specs else None


class Distiller(Updater):
    async def train(
        self, step: int, scored: Sequence[ScoredSample], age: int, dump_batch: Callable[[], Path]
    ) -> Metrics:
        metrics = await super().train(step, scored, age, dump_batch)
        for name in self._reported:
            total, tokens = (metrics.pop(f"env/{name}/{statistic}", 0) for statistic in (KL, TOKENS))
            metrics |= {f"env/{name}/{KL}": total / tokens} if tokens else {}
        return metrics

    @property
    def _reported(self) -> tuple[str, ...]:
        return tuple(self.config.training_environments) if len(self.config.data.environments) > 1 else ()

    async def _completed(self, samples: Samples, scored: Sequence[ScoredSample]) -> Samples:
        names, result = self.config.training_environments, dict(samples)
        # A dump names no environment, and is read only by a run with one teacher.
        environments = {index: scored[index].prompt.example.env_name for index in samples}
        with self.timer("teacher_logprob_inference"):
            for number, teacher in enumerate(teachers_of(self.config)):
                indices = [index for index, name in environments.items() if name in ("", *teacher.environments)]
                asked = [samples[index] for index in indices]
                answers = await self.workers.policy.teacher_logprobs(number, asked, self._sampling.temperature)
                for index, sample, answer in zip(indices, asked, answers, strict=True):
                    column = {"environment": names.index(environments[index]) if environments[index] else -1}
                    result[index] = replace(sample, columns=sample.columns | column, teacher_logprobs=answer)
        return result

    async def _current_columns(self, samples: list[Sample]) -> list[dict[str, Floats]]:
        """Over sampled tokens the divergence is a part of the advantage, so a tree's other parts need that too."""
        columns = await super()._current_columns(samples)
        if self.config.on_policy_distillation.kl_over != "sampled_token":
            return columns
        logprobs = [own["current"] for own in columns]
        if (unfiltered := Sampling(self._sampling.temperature)) != self._sampling:
            logprobs = await self.workers.policy.forward(samples, unfiltered)
        for own, sample, student in zip(columns, samples, logprobs, strict=True):
            assert sample.teacher_logprobs
            own[KL] = student - sample.teacher_logprobs.parts[0]
        return columns

    def _objective(self, loss: Objective) -> Objective:
        grpo = self.config.online
        return DistillationObjective(
            **vars(loss),
            distillation=self.config.on_policy_distillation,
            advantage_bounds=(grpo.advantage_clip_low, grpo.advantage_clip_high),
            environments=self._reported,
        )
