"""The whole result of checking a recipe."""

import shlex
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from nemo_rl.checking.advice import advice
from nemo_rl.checking.data import DataReport
from nemo_rl.checking.diagnosis import Diagnosis, Subject
from nemo_rl.checking.fixes import fix_for_all, with_fixes
from nemo_rl.checking.functions import FunctionReport
from nemo_rl.checking.quantised_base import with_quantised_base
from nemo_rl.checking.resources import Resources, size
from nemo_rl.checking.suggestions import Suggestion
from nemo_rl.config import Config
from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.config.recipe import Recipe
from nemo_rl.models.hub import Unavailable
from nemo_rl.planning.drafts import unread_draft
from nemo_rl.planning.hardware import Gpu
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.reward_models import RewardModelPlan, beside_reward_models, plan_reward_models, with_reward_models
from nemo_rl.planning.timing.step import StepTime
from nemo_rl.planning.vllm_arguments import vllms_arguments

FORMAT_VERSION = 1
_NEEDS_THE_MODEL = "divisibility of the model's sizes, stage splits, memory, KV cache, checkpoint and refit sizes"


@dataclass
class Verdict:
    diagnosis: Diagnosis
    fix_for_all: tuple[str, ...] = ()
    warnings: list[Problem] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    resources: Resources | None = None
    step_time: StepTime | None = None
    reward_models: list[RewardModelPlan] = field(default_factory=list)
    data: dict[str, int] | None = None
    sample: str | None = None  # a row as the model sees it
    suggestions: list[Suggestion] | None = None
    cost: float | None = None  # of the recipe's own layout, beside the suggestions'
    is_incomplete: bool = False  # a model, a tokenizer or the data could not be had

    @property
    def ok(self) -> bool:
        return not (self.diagnosis.errors or self.is_incomplete)

    def add_problems(self, report: DataReport | FunctionReport) -> None:
        new = [problem for problem in report.errors if problem not in self.diagnosis.errors]
        self.diagnosis = replace(self.diagnosis, errors=self.diagnosis.errors + new)
        self.fix_for_all = () if new else self.fix_for_all
        self.warnings += report.warnings

    def add(self, data: DataReport) -> None:
        self.add_problems(data)
        self.is_incomplete |= bool(data.skipped)
        self.skipped += data.skipped
        self.data = data.figures
        self.sample = data.sample

    def as_json(self) -> dict[str, Any]:
        found, resources, suggestions = self.diagnosis, self.resources, self.suggestions
        return {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "errors": list(map(self._entry, found.errors)),
            "warnings": list(map(self._entry, self.warnings)),
            "skipped": self.skipped,
            "fix_for_all": self.fix_for_all,
            "parameters": found.model and found.model.parameters,
            "adapter_parameters": found.model and found.model.adapter_parameters,
            "inert": found.recipe.inert if found.recipe else {},
            "layout": found.plan and found.plan.policy.summary(),
            "teachers": [
                {"environments": t.teacher.environments, "parameters": t.model.parameters, "layout": t.layout.summary()}
                for t in (found.plan.teachers if found.plan else ())
            ],
            "reward_models": [
                {"environments": own.environments, "parameters": own.model.parameters, "layout": own.layout.summary()}
                for own in self.reward_models
            ],
            "resources": resources and asdict(resources),
            "step_time": self.step_time and asdict(self.step_time),
            "data": self.data,
            "sample": self.sample,
            "suggestions": None if suggestions is None else list(map(asdict, suggestions)),
            "cost": self.cost,
        }

    def _entry(self, problem: Problem) -> dict[str, Any]:
        key, where = problem.key, RecipeError([], self.diagnosis.origins).heading(problem)
        return {"key": key, "where": where, "cause": problem.cause, "remedy": problem.remedy, "fix": problem.verified}


def judge(subject: Subject, gpu: Gpu, host_memory: float | None = None) -> Verdict:
    diagnosis = with_fixes(subject, subject.diagnose())
    verdict, recipe, plan = Verdict(diagnosis), diagnosis.recipe, diagnosis.plan
    if diagnosis.errors:
        verdict.fix_for_all = fix_for_all(subject, diagnosis)
    if recipe is None:
        verdict.skipped.append("Everything beyond the keys, until they are fixed.")
        return verdict

    config = recipe.config
    verdict.is_incomplete = diagnosis.unavailable is not None
    why = "It has an error."
    if missing := diagnosis.unavailable:
        why = f"{missing.cause} {missing.remedy} A copy of the config.json is enough for this check."
    if diagnosis.model is None:
        verdict.skipped.append(f"What needs the model's config.json: {_NEEDS_THE_MODEL}. {why}")
    elif missing:
        whose = "the critic's" if config.ppo else "a teacher's"
        verdict.skipped.append(f"What needs {whose} config.json: its vocabulary, its layout and memory. {why}")
    elif diagnosis.errors or not plan:
        verdict.skipped.append("Memory, KV cache, checkpoint and refit sizes, until the errors are fixed.")
    if unread := unread_draft(config.policy.generation):
        verdict.skipped.append(f"Whether the EAGLE draft fits the policy. {unread.cause} {unread.remedy}")
        verdict.is_incomplete = True
    if config.policy.generation.engine_kwargs and not vllms_arguments():
        verdict.skipped.append("The names in vllm_kwargs, as vLLM is not installed.")
    if subject.trains:
        verdict.warnings += recipe.without_consequences(advice(recipe, None if diagnosis.errors else plan))
    _add_reward_models(verdict, subject, recipe)
    if subject.trains and plan and not verdict.diagnosis.errors:
        verdict.resources = resources = _resources(config, plan, gpu, host_memory, verdict.reward_models)
        if shortfalls := list(resources.memory_warnings(config, plan)):
            hint = _smaller_base(subject, config, resources, verdict.reward_models) if plan.on_gpus else ""
            verdict.warnings += [replace(shortfalls[0], remedy=shortfalls[0].remedy + hint), *shortfalls[1:]]
        verdict.warnings += resources.disk_warnings()
    return verdict


def _resources(
    config: Config, plan: Plan, gpu: Gpu, host_memory: float | None, reward_models: list[RewardModelPlan]
) -> Resources:
    alone = Resources.of(config, plan, beside_reward_models(gpu, config, reward_models), host_memory)
    return replace(alone, gpu=gpu, memory=with_reward_models(alone.memory, config, plan, reward_models))


def _smaller_base(subject: Subject, config: Config, now: Resources, reward_models: list[RewardModelPlan]) -> str:
    """A sentence on the most exact form of base with which the recipe fits, or else on the one that needs least."""
    least, hint = now.memory.peak, ""
    for overrides, _, found in with_quantised_base(subject, config):
        if found.recipe and found.plan and not found.errors:
            then = _resources(found.recipe.config, found.plan, now.gpu, now.host_memory, reward_models)
            if not any(then.memory_warnings(found.recipe.config, found.plan)):
                return f"\n  It fits with a quantised base: {shlex.join(overrides)}"
            if (peak := then.memory.peak) < least:
                need = size(peak * config.cluster.ranks_per_gpu)
                least, hint = peak, f"\n  With a quantised base a GPU needs {need}: {shlex.join(overrides)}"
    return hint


def _add_reward_models(verdict: Verdict, subject: Subject, recipe: Recipe) -> None:
    try:
        verdict.reward_models = plan_reward_models(recipe.config, subject.trains, subject.use_published_sizes)
    except Unavailable as error:
        verdict.is_incomplete = True
        verdict.skipped.append(
            f"What needs a reward model's config.json: its layout and memory. {error.problems[0].cause}"
        )
    except RecipeError as error:
        verdict.add_problems(FunctionReport(recipe.without_consequences(error.problems)))
    for own in (own for own in verdict.reward_models if own.config.random_init):
        cause = "The reward model has random weights, so its scores mean nothing."
        verdict.warnings.append(
            Problem(own.renamed("policy.random_init"), cause, "Name a trained one, and remove this.")
        )
