import re
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.section import Section


class RewardConfig(Section):
    function: str
    """This is the reward function, as `module.function` or `file.py:function`."""
    name: str |    rewards: tuple[RewardConfig, ...] = ()
    """This lists [several rewards](environments.md#several-rewards) with weights, in place of `reward`."""
 None = None
    """Metrics and samples call the reward by this name. The default is the function's name."""
    weight: float = 1
    """The training reward is the sum of the rewards times their weights. With 0, the reward is only logged."""
    options: dict[str, Any] = Field(default_factory=dict)
    """These keyword arguments are passed to the function."""

    @property
    def label(self) -> str:
        return self.name or re.split("[.:]", self.function)[-1]


class EnvConfig(Section):
    reward: str | None = None
    """This is the reward function, as `module.function` or `file.py:function`. In `env.math`, null grades math."""
    step: str | None = None
    """This function answers each turn, in place of `reward`. A class with NeMo-RL's batched `step` also works."""
    tools: tuple[str, ...] = ()
    """The model may call these functions, which are given as import paths."""
    options: dict[str, Any] = Field(default_factory=dict)
    """These keyword arguments are passed to `reward` or `step`."""
    episode_runner: str | None = None
    """This async function [runs each episode](extending.md#your-own-episode-runner), in place of the built-in one."""
    math_verify_impl: Literal["hf_math_verify", "dapo_math_verify"] = "hf_math_verify"
    """`hf_math_verify` grades the last box or expression, and `dapo_math_verify` what follows the last `Answer:`."""
    num_workers: PositiveInt = 8
    """This many calls run at once: in processes for a plain function, and as tasks for an async one."""
    timeout_s: PositiveFloat = 30
    """One call of a reward, step or tool may take this many seconds."""
    retries: NonNegativeInt = 0
    """A call that raises or times out is tried again this many times, with growing pauses."""
    max_wait_s: NonNegativeFloat = 180
    """A call waits this many seconds for a judge that is busy or unreachable. Those tries are not `retries`."""
    max_failure_rate: float = Field(default=0.1, ge=0, lt=1)
    """Stop the run when the reward fails on more than this fraction of one batch."""
    reward_noise: NonNegativeFloat = 0
    """Add noise of up to this size, seeded by the response, so that a model that solves nothing has a gradient."""

    @property
    def grades_math(self) -> bool:
        return self.reward is None and self.step is None

    @property
    def reward_names(self) -> list[str]:
        """The names that the recipe declares. A function that returns a mapping adds `<name>/<key>` to them.

        The list is empty with `reward` or `step`, since only their code knows its names.
        """
        names = [entry.label for entry in self.rewards]
        return names + ["noise"] * bool(self.reward_noise) if names and not self.step else []

    def functions(self) -> dict[str, str]:
        """The import paths that the recipe gives, by their keys in this section."""
        paths = {"reward": self.reward, "step": self.step, "episode_runner": self.episode_runner}
        paths |= {f"tools.{n}": path for n, path in enumerate(self.tools)}
        return {key: path for key, path in paths.items() if path}
