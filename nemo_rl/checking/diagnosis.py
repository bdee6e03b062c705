"""Every error of a recipe at once: in its keys, its model, its layout and its checkpoint folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nemo_rl.checking.paths import path_problems
from nemo_rl.config.critic import in_critics_words
from nemo_rl.config.problems import Origin, Problem, RecipeError
from nemo_rl.config.recipe import Recipe, read_despite_mistakes
from nemo_rl.config.schema.distillation import TEACHERS
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.hub import Unavailable
from nemo_rl.models.model import Model, read_model
from nemo_rl.planning.plan import Plan, make_plan, plan_problems
from nemo_rl.planning.teachers import teachers_of


@dataclass(frozen=True)
class Diagnosis:
    errors: list[Problem]
    origins: dict[str, Origin]
    recipe: Recipe | None = None
    model: Model | None = None
    plan: Plan | None = None  # when the layout is valid
    unavailable: Problem | None = None  # why a model is missing, when it may yet be where the job runs
    teachers: dict[str, Model] = field(default_factory=dict)  # the teachers that could be read
    critic: Model | None = None


@dataclass(frozen=True)
class Subject:
    """A recipe as a command was given it."""

    name: str
    overrides: Sequence[str] = ()
    trains: bool = True
    use_published_sizes: bool = True  # see `read_model`
    _models: dict[str, Model | RecipeError] = field(default_factory=dict)

    def diagnose(self, *more: str) -> Diagnosis:
        """Raises only for a recipe file that cannot be read."""
        try:
            recipe = read_despite_mistakes(self.name, [*self.overrides, *more])
        except RecipeError as error:
            return Diagnosis(error.problems, dict(error.origins))
        config, of_models, unavailable = recipe.config, list[Problem](), list[Problem]()

        def read(policy: PolicyConfig, reworded: Callable[[Problem], Problem] = lambda p: p) -> Model | None:
            if isinstance(found := self._model(policy), Model):
                return found
            (unavailable if isinstance(found, Unavailable) else of_models).extend(map(reworded, found.problems))
            return None

        model = None if recipe.is_invalid("policy.model_name") else read(config.policy)
        wanted = teachers_of(config) if self.trains else []
        readable = [] if recipe.is_invalid(TEACHERS) else wanted
        teachers = {t.alias: found for t in readable if (found := read(t.config, t.reworded))}
        of_critic = config.critic if self.trains else None
        is_readable = model and not recipe.is_invalid("value.model_name")  # it would repeat the policy's problems
        critic = read(of_critic, lambda p: p.reworded(in_critics_words)) if of_critic and is_readable else None
        of_layout = list(plan_problems(config, model, self.trains, teachers, critic))
        of_paths = recipe.without_consequences(path_problems(config, self.trains))
        missing = {problem.key for problem in of_paths}  # a family's missing file would be reported twice
        errors = [
            *recipe.problems,
            *(p for p in of_models if p.key not in missing),
            *recipe.without_consequences(of_layout),
            *of_paths,
        ]
        has_models = model and len(teachers) == len(wanted) and (critic or not of_critic)
        plan = make_plan(config, self.trains, model, teachers, critic) if has_models and not of_layout else None
        return Diagnosis(errors, recipe.origins, recipe, model, plan, next(iter(unavailable), None), teachers, critic)

    def _model(self, policy: PolicyConfig) -> Model | RecipeError:
        """The result is cached, so that trying a fix does not ask the Hub again."""
        described_by = policy.model_name, policy.hf_config_overrides, policy.model_family, policy.megatron_bridge
        held_as = policy.random_init, policy.generation.backend, policy.megatron_cfg.peft, policy.reward_model_cfg
        key = repr((described_by, held_as))
        if key not in self._models:
            try:
                self._models[key] = read_model(policy, self.use_published_sizes)
            except RecipeError as error:
                self._models[key] = error
        return self._models[key]
