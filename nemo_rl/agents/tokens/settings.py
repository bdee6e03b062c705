"""What the recipe decides about an agent's calls."""

from dataclasses import dataclass
from typing import Self

from nemo_rl.agents.chat import ChatRequest, RefusedRequest
from nemo_rl.config import Config
from nemo_rl.planning.episodes import episode_limit
from nemo_rl.records.sampling import Sampling


@dataclass(frozen=True)
class SessionSettings:
    section: str  # `env.<name>`, for the keys in refusals
    sampling: Sampling
    training_sampling: Sampling  # an agent that asks for this is answered in validation too
    max_new_tokens: int  # in a call
    max_total_tokens: int  # in a call's context and response
    max_episode_tokens: int  # in the tree
    stop_strings: tuple[str, ...] = ()  # the recipe's
    keeps_reasoning: bool = True  # otherwise the episode branches where the template rewrites earlier turns
    overrides_sampling: bool = False

    @classmethod
    def of(cls, config: Config, env_name: str, sampling: Sampling, max_new_tokens: int) -> Self:
        """Validation has its own `sampling`."""
        keys = config.env[env_name]
        generation = config.policy.generation
        return cls(
            f"env.{env_name}",
            sampling,
            Sampling.of(generation),
            max_new_tokens,
            config.policy.max_total_sequence_length,
            episode_limit(config, env_name),
            tuple(generation.stop_strings or ()),
            keys.keep_reasoning,
            keys.override_sampling,
        )

    def is_overridden(self, request: ChatRequest) -> bool:
        """Whether the request asks for other sampling than it gets. The trainer knows only the recipe's."""
        asked = {"temperature": request.temperature, "top_p": request.top_p, "top_k": request.top_k}
        differing = {name: value for name, value in asked.items() if not _agrees(self.sampling, name, value)}
        for name, value in differing.items():
            if not (self.overrides_sampling or _agrees(self.training_sampling, name, value)):
                cause = f"It is {value}, and policy.generation.{name} is {vars(self.training_sampling)[name]}."
                remedy = f"Leave it out, or set {self.section}.override_sampling=true to sample as the recipe says."
                raise RefusedRequest(name, f"{cause} {remedy}")
        return bool(differing)


def _agrees(sampling: Sampling, name: str, value: float | None) -> bool:
    if name == "top_k" and value is not None and value <= 0:  # vLLM's clients turn it off so
        return sampling.top_k is None
    return value in (None, vars(sampling)[name])
