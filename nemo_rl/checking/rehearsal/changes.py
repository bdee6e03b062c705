"""The changes that make a recipe its miniature, and an account of them for the report."""

from dataclasses import dataclass, field
from typing import Any

from nemo_rl.config import Config

NEW_TOKENS, LONGEST_PROMPT = 8, 8192
CONTEXT = LONGEST_PROMPT + NEW_TOKENS
LENGTH = "policy.max_total_sequence_length"


@dataclass
class Miniature:
    real: Config
    on_gpus: bool
    changes: dict[str, Any] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)

    def replace(self, what: str, changes: dict[str, Any]) -> None:
        """Applies the changes. The report lists `what` only if they differ from the recipe."""
        if self.real.changed(changes) != self.real:
            self.replaced.append(what)
        self.changes |= changes
