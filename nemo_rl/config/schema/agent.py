import re
import shlex
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from nemo_rl.config.schema.section import Section

AGENT = "agent"  # the environment that data sets use without naming it
AGENT_TIMEOUT_S = 600
_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


class AgentKeys(Section):
    """The keys of an environment whose episodes an agent runs."""

    function: str | None = None
    """This function is the environment's [agent](agents.md), as `module.function` or `file.py:function`."""
    command: tuple[str, ...] | None = None
    """This [command](agents.md#a-command) is the agent, as a list of words or as one line. No shell reads it."""
    max_calls: PositiveInt = 100
    """An agent that calls the policy more often than this in one episode is stopped, and its episode fails."""
    max_episode_tokens: PositiveInt | None = None
    """A call is refused if all the episode's branches would then hold this many tokens. Null means 32 times
    `policy.max_total_sequence_length`."""
    keep_reasoning: bool = True
    """Earlier turns stay in the context as they were sampled. False follows a chat template that drops their reasoning,
    and the episode branches there."""
    override_sampling: bool = False
    """A call that asks for another `temperature`, `top_p` or `top_k` gets the recipe's. False refuses it."""
    max_agents: PositiveInt | None = None
    """This many episodes run at once. Null means 1,024 for a function, and 4 for each CPU core for a command."""
    endpoint_host: str = Field(default="127.0.0.1", min_length=1)
    """The [endpoint](endpoint.md) listens on this address. With `0.0.0.0`, other machines can reach it."""
    endpoint_port: int = Field(default=0, ge=0, le=65535)
    """The endpoint listens on this port. 0 takes a free one."""
    max_request_mb: PositiveFloat = 16
    """The endpoint refuses a request of more than this many MiB."""

    @field_validator("command", mode="before")
    @classmethod
    def _as_words(cls, value: Any) -> Any:
        if value in (None, "None"):
            return None
        words = shlex.split(value) if isinstance(value, str) else value
        if not (isinstance(words, list | tuple) and words and words[0]):
            raise ValueError("It should be a program with its arguments, such as [python, agent.py]")
        if isinstance(value, str) and (_SHELL_OPERATORS.intersection(words) or "=" in words[0]):
            raise ValueError("No shell reads it. To use one, write [sh, -c, 'the line']")
        return words

    @property
    def has_agent(self) -> bool:
        return bool(self.function or self.command)

    @property
    def script(self) -> tuple[int, str] | None:
        """The Python file that `command` runs, with its place among the words."""
        for index, word in enumerate(self.command or ()):
            if word.endswith(".py") and not word.startswith("-"):
                return index, word
            if not re.fullmatch(r"(.*/)?(python[\d.]*|uv)|run|-[^cm].*", word):
                break
        return None
