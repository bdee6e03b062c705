from dataclasses import dataclass
from typing import Any

from nemo_rl.records.trajectory import FinishReason


@dataclass(frozen=True)
class Attempt:
    """What a reward function is given. It returns a number, or named numbers whose sum is the reward."""

    messages: list[dict[str, Any]]  # the prompt, before the chat template
    response: str  # without special tokens
    finish_reason: FinishReason
    gold: str | None
    row: dict[str, Any]  # every column of the data set
