"""What an agent is given to do."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Task:
    messages: list[dict[str, Any]]  # the row's prompt, after the data set's template and system prompt
    gold: str | None
    row: dict[str, Any]  # every column of the data set
    tools: list[dict[str, Any]]  # the row's, as Chat Completions writes them
    seed: int  # of this episode, for an agent that draws random numbers
    max_calls: int  # after so many calls of the policy, the next one stops the agent

    @property
    def prompt(self) -> str:
        """The text of the last message."""
        return str(self.messages[-1]["content"])
