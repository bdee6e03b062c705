"""Every error of a recipe at once: in its keys, its model, its layout and its checkpoint folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nemo_rl.checking.paths import path_problems
from nemo_rl.config import Config
from nemo_rl.config.problems import Origin, Problem, RecipeError
from nemo_rl.config.recipe import Recipe, read_despite_mistakes
from nemo_rl.models.hub import Unavailable
from nemo_rl.models.model import Model, read_model
from nemo_rl.planning.plan import Plan, make_plan, plan_problems


@dataclass(frozen=True)
class Diagnosis:
    errors: list[Problem]
    origins: dict[str, Origin]
    recipe: Recipe | None = None
    model: Model | None = None
    plan: Plan | None = None  # when the layout is valid
    unavailable: Problem | None = None  # why there is no model, when it may yet be where the job runs


@dataclass(frozen=True)
class Subject:
    """A recipe as a command was given it."""

    name: str
    overrides: Sequence[str] = ()
    trains: bool = True
    from_memory: bool = True  # see `read_model`
    _models: dict[str, Model | RecipeError] = field(default_factory=dict)

    def diagnose(self, *more: str) -> Diagnosis:
        """Raises only for a recipe file that cannot be read."""
        try:
            recipe = read_despite_mistakes(self.name, [*self.overrides, *more])
        except RecipeError as error:
            return Diagnosis(error.problems, dict(error.origins))
        config, errors, unavailable = recipe.config, list(recipe.problems), None
        found = None if recipe.doubts("policy.model_name") else self._model(config)
        if isinstance(found, Unavailable):
            (unavailable,) = found.problems
        elif isinstance(found, RecipeError):
            errors += found.problems

        model = found if isinstance(found, Model) else None
        of_layout = list(plan_problems(config, model, self.trains))
        errors += recipe.real([*of_layout, *path_problems(config, self.trains)])
        plan = make_plan(config, self.trains, model) if model and not of_layout else None
        return Diagnosis(errors, recipe.origins, recipe, model, plan, unavailable)

    def _model(self, config: Config) -> Model | RecipeError:
        """Kept, so that trying a fix does not ask the Hub again."""
        policy = config.policy
        key = repr((policy.model_name, policy.hf_config_overrides, policy.generation.backend, policy.megatron_cfg.peft))
        if key not in self._models:
            try:
                self._models[key] = read_model(policy, self.from_memory)
            except RecipeError as error:
                self._models[key] = error
        return self._models[key]
