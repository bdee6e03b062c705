"""Rules that span the keys of `on_policy_distillation` and the rest of a recipe."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.distillation import DISTILLATION, TEACHERS

_ESTIMATOR, _DEFAULT = "grpo.adv_estimator.name", f"{DISTILLATION}.default_teacher_alias"


def distillation_conflicts(config: Config) -> Iterator[Problem]:
    if config.on_policy_distillation.enabled:
        yield from _teacher_names(config)
        yield from _coverage(config)
        yield from _divergence(config)
    elif not config.online.learns_from_rewards:
        cause, switch = "It learns from a teacher alone, and there is none.", f"{DISTILLATION}.enabled"
        yield Problem(_ESTIMATOR, cause, f"Turn on {switch}, or use grpo.", (DISTILLATION,))


def _teacher_names(config: Config) -> Iterator[Problem]:
    """A misspelt name would hand its environment to the default teacher, unnoticed."""
    section, environments = config.on_policy_distillation, config.data.environments
    entries, default = section.teacher_model_by_agent_name, section.default_teacher_alias
    for name in (name for name in entries if name not in (*environments, default)):
        remedy = f"Name an environment ({', '.join(environments)}), or make it {_DEFAULT}."
        yield Problem(f"{TEACHERS}.{name}", f"No data set uses an environment called {name}.", remedy, ("data",))
    named = {f"{DISTILLATION}.teacher_overrides.{name}": name for name in section.teacher_overrides}
    for key, name in (named | ({} if default is None else {_DEFAULT: default})).items():
        if name not in entries:
            yield Problem(key, f"There is no teacher called {name}.", f"Use a name in {TEACHERS}.", (TEACHERS,))


def _coverage(config: Config) -> Iterator[Problem]:
    section, environments = config.on_policy_distillation, config.training_environments
    aliases = {name: section.alias_for(name) for name in environments}
    if uncovered := [name for name, alias in aliases.items() if alias is None]:
        lenient = f"turn off {DISTILLATION}.strict_agent_name_match"
        otherwise = lenient if section.strict_agent_name_match else f"set {_DEFAULT}"
        remedy = f"Add +{TEACHERS}.{uncovered[0]}=MODEL, or {otherwise}."
        yield Problem(TEACHERS, f"No teacher scores the responses of {', '.join(uncovered)}.", remedy, (DISTILLATION,))
    elif config.online.rollout_dumps.read_dir and len(set(aliases.values())) > 1:
        cause = "Refused: a dump does not say which environment a response had, so its teacher is not known."
        yield Problem("grpo.rollout_dumps.read_dir", cause, "Use one teacher for all.", (TEACHERS,))


def _divergence(config: Config) -> Iterator[Problem]:
    section, over = config.on_policy_distillation, f"{DISTILLATION}.kl_over"
    if section.kl_over != "sampled_token":
        return
    remedy, fixes = f"Set {over} to top_k or vocabulary.", ({over: "top_k"}, {over: "vocabulary"})
    if section.kl_type != "reverse":
        cause = "The policy's own samples estimate only the reverse KL."
        yield Problem(f"{DISTILLATION}.kl_type", cause, remedy, (over,), fixes)
    if config.loss_fn.sequence_level_importance_ratios:
        cause = "GSPO has one advantage for a response, and the teacher gives each sampled token its own."
        yield Problem("loss_fn.sequence_level_importance_ratios", cause, remedy, (over,), fixes)
