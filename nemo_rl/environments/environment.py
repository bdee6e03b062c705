"""An environment answers the policy's turns and scores its episodes. A failure is counted, never a silent 0."""

import asyncio
import logging
import zlib
from dataclasses import dataclass
from textwrap import indent
from typing import Any

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.attempt import Attempt, Reply, ToolCall
from nemo_rl.environments.calls import FunctionCall
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.functions import as_components, as_reply, check_scorer, scorer_path
from nemo_rl.environments.retries import Retries
from nemo_rl.environments.runners import InlineRunner, ProcessRunner, TaskRunner
from nemo_rl.environments.tools import Toolbox, as_text
from nemo_rl.errors import RunError
from nemo_rl.tracking.terminal import printable

logger = logging.getLogger(__name__)
_FAIR_SAMPLE = 64  # in a mix, one failure among a rare environment's few episodes says little of its rate


class Environment:
    """One entry of `env`. The methods raise `CallFailed` when the user's code raises or does not answer."""

    def __init__(self, name: str, config: EnvConfig, start_seconds: float = 600, inline: bool = False) -> None:
        check_scorer(name, config)
        self.name, self.config = name, config
        self.toolbox = Toolbox(name, config)
        self._processes = InlineRunner() if inline else ProcessRunner(config, start_seconds)
        self._tasks = InlineRunner() if inline else TaskRunner(config)
        self._retries = Retries(name, config)
        self._slots = asyncio.Semaphore(config.num_workers)
        self.kinds_shown: set[str] = set()  # the kinds of failure that the run has already logged

    async def answer(self, attempt: Attempt, is_last_turn: bool) -> Reply:
        if self.config.step:
            return await self._run(FunctionCall(self.config.step, (attempt,), self.config.options, as_reply))
        calls = [] if is_last_turn or attempt.finish_reason == "length" else attempt.tool_calls
        return Reply(await asyncio.gather(*map(self._use_tool, calls)) if calls else ())

    async def final_reward(self, attempt: Attempt) -> dict[str, float]:
        call = FunctionCall(scorer_path(self.config), (attempt,), self.config.options, as_components)
        components: dict[str, float] = {} if self.config.step else await self._run(call)
        if noise := self.config.reward_noise:
            components["noise"] = noise * (zlib.crc32(attempt.response.encode()) / 2**31 - 1)
        return components

    async def _use_tool(self, call: ToolCall) -> dict[str, Any]:
        """A malformed call is not a failure: the model gets the error as the tool's reply."""
        if mistake := self.toolbox.mistake_in(call):
            return {"role": "tool", "name": call.name, "content": f"Error: {mistake}"}
        text = await self._run(FunctionCall(self.toolbox.paths[call.name], (), call.arguments, as_text, (ValueError,)))
        return {"role": "tool", "name": call.name, "content": text}

    async def _run(self, call: FunctionCall) -> Any:
        if not call.is_async:
            return await self._retries.run(lambda: self._processes.call(call))
        async with self._slots:  # kept while it waits, or the next calls would rush at a busy service
            return await self._retries.run(lambda: self._tasks.call(call))

    def close(self) -> None:
        self._processes.close()
        self._tasks.close()


@dataclass
class Failures:
    """The failures of one environment in a batch of episodes."""

    environment: Environment
    episodes: int
    whole_batch: int  # with the other environments' episodes
    count: int = 0
    first: str = ""

    def note(self, error: CallFailed, place: str) -> None:
        environment, place = self.environment, printable(place)
        self.count += 1
        self.first = self.first or f"on {place} with: {error}"
        if (kind := error.kind or error.summary) not in environment.kinds_shown:
            environment.kinds_shown.add(kind)
            logger.warning("%s failed on %s:\n%s", self._who(), place, indent(error.traceback or error.summary, "  "))
        allowed = environment.config.max_failure_rate * max(self.episodes, min(self.whole_batch, _FAIR_SAMPLE))
        if self.count > allowed or self.count == self.episodes:
            limits = "timeout_s, retries" if error.retry_after is None else "max_wait_s"
            remedy = f"Mend that, or raise env.{environment.name}.{limits} or max_failure_rate."
            raise RunError(f"{self._summary()}\n  {remedy}")

    def warn(self) -> None:
        if self.count:
            logger.warning("%s\n  They count as unsolved, and are not trained on.", self._summary())

    def _summary(self) -> str:
        return f"{self._who()} failed on {self.count} of {self.episodes} responses, first {self.first}"

    def _who(self) -> str:
        config = self.environment.config
        what = "The step" if config.step else "A tool or the reward" if config.tools else "The reward"
        return f"{what} of env.{self.environment.name}"
