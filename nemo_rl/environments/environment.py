"""What answers the policy's turns and scores its episodes. A failure is counted, and is never a quiet 0."""

import asyncio
import logging
import zlib
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.attempt import Attempt, Reply, ToolCall
from nemo_rl.environments.calls import Call, CallFailed
from nemo_rl.environments.functions import as_components, as_reply, check_scorer, scorer_path
from nemo_rl.environments.runners import ProcessRunner, TaskRunner
from nemo_rl.environments.tools import Toolbox, as_text
from nemo_rl.errors import RunError

logger = logging.getLogger(__name__)
_FAIR_SAMPLE = 64  # in a mix, one failure among a rare environment's few episodes says little of its rate


class Environment:
    """Its methods raise `CallFailed` when the user's code does not answer."""

    def __init__(self, name: str, config: EnvConfig, start_seconds: float = 600) -> None:
        check_scorer(name, config)
        self.name, self.config, self.toolbox = name, config, Toolbox(name, config)
        self._processes, self._tasks = ProcessRunner(config, start_seconds), TaskRunner(config)

    async def answer(self, attempt: Attempt, is_last_turn: bool) -> Reply:
        """The reply's reward is a mapping."""
        if self.config.step:
            reply: Reply = await self._run(Call(self.config.step, (attempt,), self.config.options, as_reply))
            return reply
        calls = [] if is_last_turn or attempt.finish_reason == "length" else attempt.tool_calls
        return Reply(await asyncio.gather(*map(self._use_tool, calls)) if calls else (), {})

    async def final_reward(self, attempt: Attempt) -> dict[str, float]:
        call = Call(scorer_path(self.config), (attempt,), self.config.options, as_components)
        components: dict[str, float] = {} if self.config.step else await self._run(call)
        if noise := self.config.reward_noise:
            components["noise"] = noise * (zlib.crc32(attempt.response.encode()) / 2**31 - 1)
        return components

    async def _use_tool(self, call: ToolCall) -> dict[str, Any]:
        """A mistake of the model's is the model's to read, and no failure."""
        if mistake := self.toolbox.mistake_in(call):
            return {"role": "tool", "name": call.name, "content": f"Error: {mistake}"}
        text = await self._run(Call(self.toolbox.paths[call.name], (), call.arguments, as_text, (ValueError,)))
        return {"role": "tool", "name": call.name, "content": text}

    async def _run(self, call: Call) -> Any:
        for _ in range(1 + self.config.retries):
            outcome = await (self._tasks if call.is_async else self._processes).call(call)
            if not isinstance(outcome, CallFailed):
                return outcome
        raise outcome

    def close(self) -> None:
        self._processes.close()
        self._tasks.close()


@dataclass
class Failures:
    """Of one environment, in a batch of episodes."""

    environment: Environment
    episodes: int
    whole_batch: int  # with the other environments' episodes
    causes: list[str] = field(default_factory=list)

    def note(self, cause: str) -> None:
        self.causes.append(cause)
        allowed = self.environment.config.max_failure_rate * max(self.episodes, min(self.whole_batch, _FAIR_SAMPLE))
        if len(self.causes) > allowed or len(self.causes) == self.episodes:
            remedy = f"Mend the function, or raise env.{self.environment.name}.timeout_s, retries or max_failure_rate."
            raise RunError(f"{self._summary()}, first with: {self.causes[0]}\n  {remedy}")

    def warn(self) -> None:
        if self.causes:
            logger.warning("%s, which are left out. The first: %s", self._summary(), self.causes[0])

    def _summary(self) -> str:
        config = self.environment.config
        what = "The step" if config.step else "A tool or the reward" if config.tools else "The reward"
        return f"{what} of env.{self.environment.name} failed on {len(self.causes)} of {self.episodes} responses"
