"""An environment answers the policy's turns and scores its episodes."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.data.dataset import Example
from nemo_rl.environments.attempt import NO_REPLY, Attempt, Reply, ToolCall
from nemo_rl.environments.calls import FunctionCall
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.functions import check_step
from nemo_rl.environments.retries import Retries
from nemo_rl.environments.rewards import EndedEpisode, Reward, rewards_of
from nemo_rl.environments.runners import InlineRunner, ProcessRunner, Runner, TaskRunner
from nemo_rl.environments.score import Score, combine
from nemo_rl.environments.tools import Toolbox, as_text
from nemo_rl.environments.trl_rewards import trl_call
from nemo_rl.environments.values import RewardValue, as_reply, as_value
from nemo_rl.environments.verl_rewards import verl_call

GroupReward = Callable[[Example, Sequence[EndedEpisode]], Awaitable[list[RewardValue | CallFailed]]]


class Environment:
    """One entry of `env`. If it is `inline` or has a `runner`, it starts no process or thread."""

    def __init__(
        self,
        name: str,
        config: EnvConfig,
        start_seconds: float = 600,
        inline: bool = False,
        runner: Runner | None = None,
    ) -> None:
        check_step(name, config)
        runner = InlineRunner() if inline else runner
        self.name = name
        self.config = config
        self.rewards = rewards_of(name, config)
        self.scores_groups = any(reward.signature in ("trl", "model") for reward in self.rewards)
        self.reward_model: GroupReward | None = None  # the run gives it, if the environment names one
        self.shown: set[str] = set()  # the kinds of failure that the run has already logged
        self._processes = runner or ProcessRunner(config, start_seconds)
        self._tasks = runner or TaskRunner(config)
        # By reward, so that a judge that is down or slow holds up no other.
        self._retries = defaultdict[str, Retries](lambda: Retries(name, config))
        self._slots = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(config.num_workers))

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.name, self.config)

    async def answer(self, attempt: Attempt, is_last_turn: bool) -> Reply:
        """Raises `CallFailed` when the user's code raises or does not answer."""
        if self.config.step:
            return await self._run(FunctionCall(self.config.step, (attempt,), self.config.options, as_reply))
        calls = [] if is_last_turn or attempt.finish_reason == "length" else attempt.tool_calls
        return Reply(await asyncio.gather(*map(self._use_tool, calls))) if calls else NO_REPLY

    async def score(self, example: Example, responses: Sequence[EndedEpisode], max_steps: int) -> list[Score]:
        """Scores responses to one prompt. If the environment `scores_groups`, they should be all of its responses."""
        by_reward = await _all([self._outcomes(reward, example, responses, max_steps) for reward in self.rewards])
        return [
            combine(self.config, self.rewards, [outcomes[index] for outcomes in by_reward], response)
            for index, response in enumerate(responses)
        ]

    async def _outcomes(
        self, reward: Reward, example: Example, responses: Sequence[EndedEpisode], max_steps: int
    ) -> list[RewardValue | CallFailed]:
        if reward.signature == "model":
            assert self.reward_model
            return await self.reward_model(example, responses)
        if reward.signature == "trl":
            outcome = await self._try(trl_call(reward, example, responses, max_steps), reward.name)
            return [outcome] * len(responses) if isinstance(outcome, CallFailed) else outcome
        if reward.signature == "verl":
            calls = [verl_call(reward, example, response) for response in responses]
        else:
            calls = [
                FunctionCall(reward.config.function, (r.attempt,), reward.config.options, as_value) for r in responses
            ]
        return await _all([self._try(call, reward.name) for call in calls])

    async def _use_tool(self, call: ToolCall) -> dict[str, Any]:
        """A malformed call is not a failure: the model gets the error as the tool's reply."""
        if mistake := self.toolbox.mistake_in(call):
            return {"role": "tool", "name": call.name, "content": f"Error: {mistake}"}
        text = await self._run(FunctionCall(self.toolbox.paths[call.name], (), call.arguments, as_text, (ValueError,)))
        return {"role": "tool", "name": call.name, "content": text}

    async def _run(self, call: FunctionCall) -> Any:
        if isinstance(outcome := await self._try(call), CallFailed):
            raise outcome
        return outcome

    async def _try(self, call: FunctionCall, reward: str = "") -> Any:
        """The call's result, or its `CallFailed`."""
        if not call.is_async:
            return await self._retries[reward].run(lambda: self._processes.call(call))
        async with self._slots[reward]:  # kept while it waits, or the next calls would rush at a busy service
            return await self._retries[reward].run(lambda: self._tasks.call(call))

    def close(self) -> None:
        self._processes.close()
        self._tasks.close()


async def _all[T](awaitables: Sequence[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, which would make a task for a lone one. That costs more than most rewards do."""
    return [await awaitables[0]] if len(awaitables) == 1 else await asyncio.gather(*awaitables)
