"""What an engine is asked, and what it answers."""

from dataclasses import dataclass

from nemo_rl.config.schema.generation import GenerationConfig
from nemo_rl.records.replay import NO_REPLAY, Replay
from nemo_rl.records.trajectory import FinishReason, Floats, Tokens, Versions


@dataclass(frozen=True)
class Sampling:
    """The distribution that is sampled. The trainer applies the same to its logits."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None

    @classmethod
    def of(cls, config: GenerationConfig) -> "Sampling":
        return cls(config.temperature, config.top_p, config.top_k)

    @property
    def filters(self) -> bool:
        return self.top_p < 1 or self.top_k is not None


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Tokens  # one array for the whole group
    seed: int
    max_new_tokens: int
    sampling: Sampling
    stop_strings: tuple[str, ...] | None = None  # None: the recipe's
    ignores_stops: bool = False
    is_urgent: bool = False  # it goes ahead of the requests that are waiting
    stop_tokens: tuple[int, ...] | None = None  # None: the recipe's


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: Tokens
    logprobs: Floats
    finish_reason: FinishReason
    versions: Versions
    replay: Replay = NO_REPLAY
    text: str = ""
