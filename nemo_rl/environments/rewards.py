"""An environment's rewards: which signature each has, and whether it can be called with its options."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Literal

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.env import EnvConfig, RewardConfig
from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.functions import checked_import
from nemo_rl.errors import closest, did_you_mean
from nemo_rl.records.trajectory import Tokens

Signature = Literal["attempt", "trl", "verl", "model"]
_TRL = ("prompts", "completions", "completion_ids")
_GIVEN: dict[Signature, tuple[str, ...]] = {
    "attempt": (),
    "trl": (*_TRL, "trainer_state", "log_metric", "log_extra"),
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
}
_REMEDY = (
    "Define it as reward(attempt, option=...), as TRL's reward(completions, **kwargs), or as verl's "
    "reward(data_source, solution_str, ground_truth, extra_info)."
)


@dataclass(slots=True)
class EndedEpisode:
    """An episode that has ended, as its rewards get it."""

    attempt: Attempt  # the last
    turn_rewards: Mapping[str, float]  # the sums of its replies' rewards, by name
    tokens: Tokens | None  # of all turns. `nemo-rl score` has them only for a reward that names them.
    steps: int  # that its weights had been trained for

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [*self.attempt.history, {"role": "assistant", "content": self.attempt.response}]

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)


@dataclass(frozen=True)
class Reward:
    name: str  # empty for `env.<name>.reward`, whose named numbers get no prefix
    config: RewardConfig
    signature: Signature
    parameters: frozenset[str]
    takes_any_keyword: bool

    @classmethod
    def checked(cls, key: str, config: RewardConfig) -> "Reward":
        """`key` is that of its function in the recipe."""
        name = config.label if key.endswith(".function") else ""
        if config.is_model:
            return cls(name, config, "model", frozenset(), takes_any_keyword=False)
        function, section = checked_import(key, config.function), key.rpartition(".")[0]
        if inspect.isclass(function):
            remedy = "Name a function or an instance. A class with NeMo-RL's batched step belongs under `step`."
            raise refuse(key, "It is a class.", remedy)
        try:
            declared = inspect.signature(function)
        except ValueError:
            raise refuse(key, "Its parameters cannot be read.", _REMEDY) from None
        kinds = {name: parameter.kind for name, parameter in declared.parameters.items()}
        named = [name for name in kinds if kinds[name] not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        signature = _signature_of([declared.parameters[name] for name in named if name not in config.options])
        reward = cls(name, config, signature, frozenset(named), Parameter.VAR_KEYWORD in kinds.values())
        reward._check_options(key, section, declared)
        if config.conversational is not None and signature != "trl":
            raise refuse(f"{section}.conversational", "It is for a function with TRL's signature.", "Remove it.")
        return reward

    def accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Those of the keyword arguments that the function takes, with its options."""
        taken = {name: value for name, value in arguments.items() if self.takes_any_keyword or name in self.parameters}
        return taken | self.config.options

    def _check_options(self, key: str, section: str, declared: inspect.Signature) -> None:
        options, given = self.config.options, _GIVEN[self.signature]
        unset = [name for name in declared.parameters if name in self.parameters - {"attempt", *options, *given}]
        for name in options:
            if name in given:
                raise refuse(f"{section}.options.{name}", "The run gives the function this argument.", "Remove it.")
            # **kwargs would swallow a misspelt option.
            near = closest(name, unset, cutoff=0.75 if self.takes_any_keyword else 0.6)
            if near and name not in self.parameters:
                cause = f"{self.config.label} has no parameter {name}."
                raise refuse(f"{section}.options.{name}", cause, did_you_mean(near, ""))
        try:
            if self.signature == "attempt":
                declared.bind(None, **options)
            else:  # TRL's other parameters are columns, which only the rows know
                bind = declared.bind_partial if self.signature == "trl" else declared.bind
                bind(**self.accepted(dict.fromkeys(given)))
        except TypeError as error:
            what = {"attempt": "one attempt", "trl": "TRL's arguments", "verl": "verl's arguments"}[self.signature]
            cause = f"It cannot be called with {what}{f' and {section}.options' * bool(options)}: {error}."
            remedy = f"Make {section}.options fit its parameters: {', '.join(declared.parameters)}."
            raise refuse(key, cause, remedy if options or self.signature != "attempt" else _REMEDY) from None


def rewards_of(name: str, config: EnvConfig) -> list[Reward]:
    return [Reward.checked(f"env.{name}.{key}", entry) for key, entry in config.reward_entries().items()]


def _signature_of(parameters: list[Parameter]) -> Signature:
    """A later parameter with a default may be an option of a function that takes an attempt."""
    names = [p.name for index, p in enumerate(parameters) if not index or p.default is Parameter.empty]
    if names[:1] == ["attempt"]:
        return "attempt"
    return "trl" if set(names) & set(_TRL) else "verl" if {"solution_str", "data_source"} & set(names) else "attempt"
