"""Scoring responses that are given as text."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from textwrap import indent
from typing import TYPE_CHECKING, Any

import numpy as np

from nemo_rl.checking.scoring.runner import Debugger, TimedRunner
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.data.dataset import Example
from nemo_rl.environments.attempt import Attempt, Reply, ToolCall
from nemo_rl.environments.environment import Environment
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.failures import culprit
from nemo_rl.environments.functions import ImportFailed
from nemo_rl.environments.rewards import EndedEpisode
from nemo_rl.environments.score import Score
from nemo_rl.environments.values import as_components
from nemo_rl.records.trajectory import FinishReason, Tokens

if TYPE_CHECKING:
    from nemo_rl.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Transcript:
    """What follows a prompt. The policy's messages are those with a `reward` key, as in logged samples."""

    messages: list[dict[str, Any]]
    finish_reason: FinishReason = "stop"
    steps: int = 0  # that its weights had been trained for

    @classmethod
    def of(cls, response: str, finish_reason: FinishReason = "stop", steps: int = 0) -> "Transcript":
        return cls([{"role": "assistant", "content": response, "reward": None}], finish_reason, steps)


Task = tuple[Example, Sequence[Transcript]]  # a group


class Scorer:
    def __init__(self, config: Config, with_noise: bool) -> None:
        self.config = config
        self.environments: dict[str, Environment] = {}
        self.replies: dict[str, Reply] = {}  # a step's latest, by the response that it answered
        self._loop = asyncio.new_event_loop()
        self._failures: dict[tuple[str, str], tuple[str, CallFailed]] = {}  # the first of each kind, with its row
        self._counts = Counter[tuple[str, str]]()
        debugger = Debugger()
        for name in config.data.environments:
            env = config.env[name] if with_noise else config.env[name].model_copy(update={"reward_noise": 0})
            if env.model_name:
                cause = "A reward model needs the run's devices, and this command starts no worker."
                raise refuse(
                    f"env.{name}.model_name", cause, "Run nemo-rl eval, and read its scores with nemo-rl samples."
                )
            try:
                self.environments[name] = Environment(name, env, runner=TimedRunner(env.timeout_s, debugger))
            except ImportFailed as error:
                raise error.with_its_traceback() from None

    def score(self, tasks: Sequence[Task], notes_failures: bool = True) -> list[list[Score]]:
        async def score_all() -> list[list[Score]]:
            slots = asyncio.Semaphore(max(env.config.num_workers for env in self.environments.values()))
            return await asyncio.gather(*(self._group(*task, slots) for task in tasks))

        scores = self._loop.run_until_complete(score_all())
        for (example, _), group in zip(tasks, scores, strict=True) if notes_failures else ():
            for name, failure in (item for score in group for item in score.failures.items()):
                who = f"{culprit(self.environments[example.env_name], name)} of env.{example.env_name}"
                self._failures.setdefault(kind := (who, failure.kind or failure.summary), (example.place, failure))
                self._counts[kind] += 1
        return scores

    def failures(self) -> Iterator[str]:
        """A paragraph for each kind of failure so far."""
        for kind, (place, failure) in self._failures.items():
            details = indent(failure.traceback or failure.summary, "  ")
            yield f"error: {kind[0]} failed on {self._counts[kind]} response(s), first on {place}:\n{details}"

    async def _group(
        self, example: Example, transcripts: Sequence[Transcript], slots: asyncio.Semaphore
    ) -> list[Score]:
        environment = self.environments[example.env_name]
        async with slots:
            ended = [await self._replay(environment, example, transcript) for transcript in transcripts]
            responses = [response for response in ended if isinstance(response, EndedEpisode)]
            scores = iter(
                await environment.score(example, responses, self.config.online.max_num_steps) if responses else ()
            )
        return [next(scores) if isinstance(end, EndedEpisode) else Score(failures={"": end}) for end in ended]

    async def _replay(
        self, environment: Environment, example: Example, transcript: Transcript
    ) -> EndedEpisode | CallFailed:
        """A step answers each of the policy's messages again. The replies in the transcript stay as they were."""
        messages = [{key: value for key, value in m.items() if key != "reward"} for m in transcript.messages]
        turns = [index for index, message in enumerate(transcript.messages) if "reward" in message]
        rewards = Counter[str]()
        state = None
        for index in turns:
            text = messages[index]["content"]
            reason = transcript.finish_reason if index == turns[-1] else "stop"
            calls = self._tool_calls(environment, text)
            attempt = Attempt(example.messages, text, reason, example.gold, example.row, messages[:index], calls, state)
            if environment.config.step:
                try:
                    self.replies[text] = reply = await environment.answer(attempt, is_last_turn=False)
                except CallFailed as failure:
                    return failure
                rewards.update(as_components(reply.reward))
                state = reply.state
        return EndedEpisode(attempt, rewards, self._tokens(environment, messages, reason), transcript.steps)

    def _tool_calls(self, environment: Environment, text: str) -> list[ToolCall]:
        """Without a step, the calls were answered before the last response, and the tokenizer can stay unloaded."""
        if not (environment.config.step and environment.config.tools):
            return []
        from nemo_rl.environments.tool_calls import reader_for

        return reader_for(self._tokenizer, environment.toolbox)(text)

    def _tokens(self, environment: Environment, messages: list[dict[str, Any]], reason: FinishReason) -> Tokens | None:
        if not any("completion_ids" in reward.parameters for reward in environment.rewards):
            return None
        hf = self._tokenizer.hf
        tokens = [token for message in messages for token in hf.encode(message["content"], add_special_tokens=False)]
        return np.array(tokens + [hf.eos_token_id] * (reason == "stop"), np.int32)

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from nemo_rl.data.tokenizer import Tokenizer  # slow

        return Tokenizer(self.config.policy.tokenizer, None)
