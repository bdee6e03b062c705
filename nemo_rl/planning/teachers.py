"""A recipe's teachers. Each is described as a policy would be, so the policy's rules and readers serve for it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from nemo_rl.config import Config
from nemo_rl.config.problems import Problem, rewording
from nemo_rl.config.schema.distillation import DISTILLATION, TEACHERS, TeacherConfig
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.model import Model, read_model
from nemo_rl.planning.frozen import frozen_config
from nemo_rl.planning.policy import PolicyLayout, policy_layout, policy_problems

_LAYOUT = TeacherConfig.model_fields.keys() & MegatronConfig.model_fields.keys()
_POLICY_KEY = re.compile(r"policy\.(?:megatron_cfg\.)?(tokenizer\.name|\w+)")
TeacherModels = Mapping[str, Model]  # by alias


@dataclass(frozen=True)
class Teacher:
    alias: str
    environments: tuple[str, ...]
    config: PolicyConfig
    overridden: frozenset[str]  # its keys in `teacher_overrides`

    def read(self, use_published_sizes: bool = False) -> Model:
        with self.naming_its_keys():
            return read_model(self.config, use_published_sizes)

    def naming_its_keys(self) -> AbstractContextManager[None]:
        """Problems that are found inside name this teacher's keys, and not the policy's."""
        return rewording(self.reworded)

    def reworded(self, problem: Problem) -> Problem:
        return replace(problem, involves=(*problem.involves, "policy.model_name")).reworded(self.renamed)

    def renamed(self, text: str) -> str:
        """The text with this teacher's keys in place of the policy's."""

        def key(found: re.Match[str]) -> str:
            name = found[1].replace(".", "_")
            if name not in TeacherConfig.model_fields:
                return f"{TEACHERS}.{self.alias}" if name == "model_name" else found[0]
            section = f"teacher_overrides.{self.alias}" if name in self.overridden else "default_teacher_cfg"
            return f"{DISTILLATION}.{section}.{name}"

        return _POLICY_KEY.sub(key, text)


@dataclass(frozen=True)
class TeacherPlan:
    teacher: Teacher
    model: Model
    layout: PolicyLayout


def teachers_of(config: Config) -> list[Teacher]:
    """The teachers that some training data needs. Entries with the same model and settings are one."""
    section, found = config.on_policy_distillation, dict[str, Teacher]()
    for environment in config.training_environments if section.enabled else ():
        if (alias := section.alias_for(environment)) is not None:
            overrides = section.teacher_overrides.get(alias, TeacherConfig()).model_dump(exclude_unset=True)
            settings = section.default_teacher_cfg.model_copy(update=overrides)
            policy = _as_policy(config.policy, section.teacher_model_by_agent_name[alias], settings)
            same = found.get(repr(policy)) or Teacher(alias, (), policy, frozenset(overrides))
            found[repr(policy)] = replace(same, environments=(*same.environments, environment))
    return list(found.values())


def plan_teachers(config: Config, models: TeacherModels, ranks: int) -> tuple[TeacherPlan, ...]:
    found = ((teacher, models[teacher.alias]) for teacher in teachers_of(config))
    return tuple(TeacherPlan(t, m, policy_layout(t.config.megatron_cfg, m.architecture, ranks)) for t, m in found)


def teacher_problems(config: Config, student: Model | None, models: TeacherModels, ranks: int) -> Iterator[Problem]:
    """A teacher without a model gets only the problems that do not depend on it."""
    section, problems = config.on_policy_distillation, list[Problem]()
    for teacher in teachers_of(config):
        model, megatron = models.get(teacher.alias), teacher.config.megatron_cfg
        found = [
            *policy_problems(megatron, model.architecture if model else None, ranks, config.cluster.ranks_per_node),
            *(_pairing_problems(config, student, model) if model else ()),
        ]
        problems += map(teacher.reworded, found)
    yield from {(p.key, p.cause): p for p in problems}.values()  # teachers may share a bad default
    size = student.architecture.vocab_size if student else None
    if section.enabled and section.kl_over == "top_k" and size and section.topk_logits_k >= size:
        over, cause = f"{DISTILLATION}.kl_over", f"The top {section.topk_logits_k} would be all {size} tokens."
        remedy = f"Lower {DISTILLATION}.topk_logits_k, or set {over} to vocabulary."
        yield Problem(f"{DISTILLATION}.topk_logits_k", cause, remedy, (over,), ({over: "vocabulary"},))


def _pairing_problems(config: Config, student: Model | None, teacher: Model) -> Iterator[Problem]:
    theirs, length = teacher.architecture, "policy.max_total_sequence_length"
    if student and theirs.vocab_size != student.architecture.vocab_size:
        cause = (
            f"Refused: the teacher's vocabulary has {theirs.vocab_size} entries, and the policy's "
            f"{student.architecture.vocab_size}. The teacher scores the policy's own token ids."
        )
        yield Problem("policy.model_name", cause, "Use a teacher with the policy's tokenizer and vocab_size.")
    if config.at(length) > theirs.context:
        cause, remedy = f"The teacher's context is {theirs.context} tokens.", f"Lower {length}."
        yield Problem(length, cause, remedy, fixes=({length: theirs.context},))


def _as_policy(policy: PolicyConfig, name: str, settings: TeacherConfig) -> PolicyConfig:
    changes: dict[str, object] = {
        "model_name": name,
        "hf_config_overrides": settings.hf_config_overrides,
        "model_family": settings.model_family,
        "random_init": settings.random_init,
        "precision": settings.precision or policy.precision,
        "tokenizer": policy.tokenizer.model_copy(update={"name": settings.tokenizer_name or name}),
    }
    return frozen_config(policy, changes, settings.model_dump(include=_LAYOUT), settings.micro_batch_size)
