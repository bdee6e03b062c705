"""What an engine is asked, and what it answers."""

from dataclasses import dataclass

from nemo_rl.records.trajectory import FinishReason, Floats, Routes, Tokens


@dataclass(frozen=True)
class Sampling:
    """The distribution that is sampled. The trainer applies the same to its logits."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None

    @property
    def filters(self) -> bool:
        return self.top_p < 1 or self.top_k is not None


@dataclass(frozen=True, eq=False)
class Request:
    """One response for each seed."""

    prompt: Tokens
    seeds: tuple[int, ...]
    max_new_tokens: int
    sampling: Sampling
    ignores_stops: bool = False


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: Tokens
    logprobs: Floats
    finish_reason: FinishReason
    version: int
    routes: Routes | None = None
    text: str = ""
