import re
from typing import Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from nemo_rl.config.schema.agent import AGENT_TIMEOUT_S, AgentKeys
from nemo_rl.config.schema.reward_model import REWARD_MODEL, RewardModelKeys
from nemo_rl.config.schema.section import Section

NOISE = "noise"  # the name under which `reward_noise` is logged
_MATH = "nemo_rl.environments.math"


class RewardConfig(Section):
    function: str
    """This is the reward function, as `module.function` or `file.py:function`, or else `reward_model`."""
    name: str | None = None
    """Metrics and samples call the reward by this name. The default is the function's name."""
    weight: float = 1
    """The training reward is the sum of the rewards times their weights. With 0, the reward is only logged."""
    options: dict[str, Any] = Field(default_factory=dict)
    """These keyword arguments are passed to the function."""
    conversational: bool | None = None
    """A function with TRL's signature gets messages if this is true, and text if false. Null follows the data row."""

    @field_validator("name")
    @classmethod
    def _fits_a_metric(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[\w.-]{1,64}", name):
            raise ValueError("A name has up to 64 letters, digits, dots, hyphens and underscores")
        return name

    @property
    def label(self) -> str:
        return self.name or re.split("[.:]", self.function)[-1]

    @property
    def is_model(self) -> bool:
        return self.function == REWARD_MODEL

    @property
    def is_math_grader(self) -> bool:
        return self.function.replace(":", ".").startswith(f"{_MATH}.")


class EnvConfig(RewardModelKeys, AgentKeys):
    reward: str | None = None
    """This is the reward function, as `module.function` or `file.py:function`. In `env.math`, null grades math."""
    rewards: tuple[RewardConfig, ...] = ()
    """This lists [several rewards](environments.md#several-rewards) with weights, in place of `reward`."""
    step: str | None = None
    """This function answers each turn, in place of `reward`. A class with NeMo-RL's batched `step` also works."""
    tools: tuple[str, ...] = ()
    """The model may call these functions, which are given as import paths."""
    options: dict[str, Any] = Field(default_factory=dict)
    """These keyword arguments are passed to the agent's `function`, or else to `reward` or `step`."""
    solved_by: str | None = None
    """This reward, given by name, says what [counts as solved](environments.md#which-responses-count-as-solved)."""
    solved_threshold: float | None = None
    """A response is solved when `solved_by`, or without it the whole reward, is at least this. Null means above 0."""
    episode_runner: str | None = None
    """This async function [runs each episode](extending.md#your-own-episode-runner), in place of the built-in one."""
    math_verify_impl: Literal["hf_math_verify", "dapo_math_verify"] = "hf_math_verify"
    """`hf_math_verify` grades the last box or expression, and `dapo_math_verify` what follows the last `Answer:`."""
    num_workers: PositiveInt = 8
    """This many calls run at once: in processes for plain functions, and as tasks for each async one. Agents share
    up to this many processes."""
    timeout_s: PositiveFloat = 30
    """One call of a reward, step or tool may take this many seconds. So may an agent's episode, without the time that
    it waits for the policy. With an agent, the default is 600."""
    retries: NonNegativeInt = 0
    """A call or an agent that raises or times out is tried again this many times, with growing pauses."""
    max_wait_s: NonNegativeFloat = 180
    """A call waits this many seconds for a judge that is busy or unreachable. Those tries are not `retries`."""
    max_failure_rate: float = Field(default=0.1, ge=0, lt=1)
    """Stop the run when the reward fails on more than this fraction of one batch. Those of weight 0 do not count."""
    reward_noise: NonNegativeFloat = 0
    """Add noise of up to this size, seeded by the response, so that a model that solves nothing has a gradient."""

    @field_validator("rewards", mode="before")
    @classmethod
    def _is_a_list_of_entries(cls, value: Any) -> Any:
        if isinstance(value, str | dict) or (isinstance(value, list) and any(isinstance(v, str) for v in value)):
            raise ValueError("It should be a list of entries such as {function: rewards.py:correct}")
        return () if value is None else value

    @model_validator(mode="before")
    @classmethod
    def _gives_agents_longer(cls, values: Any) -> Any:
        has_agent = isinstance(values, dict) and (values.get("function") or values.get("command"))
        return {"timeout_s": AGENT_TIMEOUT_S} | values if has_agent else values

    @property
    def has_default_reward(self) -> bool:
        return not (self.reward or self.rewards or self.step or self.model_name or self.has_agent)

    @property
    def grades_math(self) -> bool:
        """Whether training depends on the built-in math grader, which needs a usable gold in each row."""
        return self.has_default_reward or any(entry.weight and entry.is_math_grader for entry in self.rewards)

    @property
    def reward_names(self) -> list[str]:
        """The names that the recipe declares. A function that returns a mapping adds `<name>/<key>` to them.

        The list is empty with `reward`, `step` or an agent, since only their code knows its names.
        """
        names = [entry.label for entry in self.rewards]
        has_others = self.step or self.episode_runner or self.has_agent
        return names + [NOISE] * bool(self.reward_noise) if names and not has_others else []

    def reward_entries(self) -> dict[str, RewardConfig]:
        """The rewards that score an episode's last response, by the keys of their functions in this section."""
        if self.rewards or self.step or (self.has_agent and not (self.reward or self.model_name)):
            return {f"rewards.{n}.function": entry for n, entry in enumerate(self.rewards)}
        default = REWARD_MODEL if self.model_name else f"{_MATH}.{self.math_verify_impl}"
        return {"reward": RewardConfig(function=self.reward or default, options={} if self.function else self.options)}

    def functions(self) -> dict[str, str]:
        """The import paths that the recipe gives, by their keys in this section."""
        paths = {
            "reward": self.reward,
            "step": self.step,
            "episode_runner": self.episode_runner,
            "function": self.function,
        }
        paths |= {f"rewards.{n}.function": entry.function for n, entry in enumerate(self.rewards)}
        paths |= {f"tools.{n}": path for n, path in enumerate(self.tools)}
        return {key: path for key, path in paths.items() if path and path != REWARD_MODEL}
