from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.section import Section


class EnvConfig(Section):
    reward: str | None = None
    """A function, as `module.function` or `file.py:function`. Null in `env.math`, which grades math answers."""
    step: str | None = None
    """In place of `reward`: a function that answers each turn, or a class with NeMo-RL's batched `step`."""
    tools: tuple[str, ...] = ()
    """Functions that the model may call."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `reward` or `step`."""
    episode_runner: str | None = None
    """An async function that [runs each episode](extending.md#your-own-episode-runner)."""
    math_verify_impl: Literal["hf_math_verify", "dapo_math_verify"] = "hf_math_verify"
    """`dapo_math_verify` reads the last line that starts with `Answer:`."""
    num_workers: PositiveInt = 8
    """Calls at once: processes for a plain function, tasks for an async one."""
    timeout_s: PositiveFloat = 30
    """For one call."""
    retries: NonNegativeInt = 0
    """Further tries after a call raises or times out, with growing pauses."""
    max_wait_s: NonNegativeFloat = 180
    """How long a call waits for a judge that is busy or out of reach. Those tries do not count as `retries`."""
    max_failure_rate: float = Field(default=0.1, ge=0, lt=1)
    """Stop the run when a larger share of one batch has no reward."""
    reward_noise: NonNegativeFloat = 0
    """Moves a reward by up to this much, fixed by the text, so that a model which solves nothing has a gradient."""

    @property
    def grades_math(self) -> bool:
        return self.reward is None and self.step is None

    def functions(self) -> dict[str, str]:
        """The import paths that the recipe gives, by their keys in this section."""
        paths = {"reward": self.reward, "step": self.step, "episode_runner": self.episode_runner}
        paths |= {f"tools.{n}": path for n, path in enumerate(self.tools)}
        return {key: path for key, path in paths.items() if path}
