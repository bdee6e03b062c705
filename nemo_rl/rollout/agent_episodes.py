"""An episode that an agent runs. It makes its own calls, and its session keeps their tokens."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import dropwhile
from typing import Any

import numpy as np

from nemo_rl.agents.task import Task
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.retries import Retries
from nemo_rl.environments.rewards import EndedEpisode
from nemo_rl.environments.score import Score
from nemo_rl.records.sampling import Completion, Request
from nemo_rl.records.trajectory import Trajectory
from nemo_rl.rollout.episodes import EpisodeSettings
from nemo_rl.rollout.inputs import Inputs


class AgentEpisode:
    def __init__(
        self,
        prompt: Prompt,
        seed: int,
        inputs: Inputs,
        settings: EpisodeSettings,
        engine: Callable[[Request], Awaitable[Completion]],
    ) -> None:
        self._prompt = prompt
        self._example = example = prompt.example
        self._environment = inputs.environments[example.env_name]
        self._agent = inputs.agents[example.env_name]
        self._sampling = settings.sampling
        self._engine = engine
        most = self._environment.config.max_calls
        self._task = Task(example.messages, example.gold, example.row, example.tools or [], seed, most)

    async def run(self) -> CallFailed | None:
        """Returns the agent's failure, if it had one."""
        failure: CallFailed | None = await Retries(self._environment.name, self._environment.config).run(self._try)
        return failure

    def response(self) -> EndedEpisode:
        example, tree = self._example, self._tree
        *history, last = dropwhile(lambda message: message["role"] != "assistant", self._after_the_prompt())
        attempt = Attempt(example.messages, last["content"], tree.finish_reason, example.gold, example.row, history)
        return EndedEpisode(attempt, self._rewards, tree.response[tree.loss_mask], int(tree.versions.max()))

    def trajectory(self, score: Score) -> Trajectory:
        return replace(self._tree, messages=self._messages(score.reward), **score.fields())

    async def _try(self) -> CallFailed | None:
        ran = await self._agent.run(self._task, self._sampling, self._engine)
        tree = ran.session.trajectory(self._prompt.serial)
        outcome, counter = ran.outcome, ran.counter
        if not (counter or tree):
            outcome, counter = _no_response(ran.calls), "agent_no_calls"
        elif outcome is None and not self._environment.rewards:
            outcome, counter = _no_reward(self._environment.name, self._environment.config.function), "agent_no_rewards"
        tree = tree or _empty(self._prompt)
        self._tree = replace(tree, counts={"calls": 0, **tree.counts, **({counter: 1} if counter else {})})
        if isinstance(outcome, CallFailed):
            return outcome
        self._rewards = outcome or {}
        return None

    def _after_the_prompt(self) -> list[dict[str, Any]]:
        """All the messages, if the agent did not begin with the row's."""
        messages, prompt = self._tree.messages, self._example.messages
        return messages[len(prompt) :] if messages[: len(prompt)] == prompt else messages

    def _messages(self, reward: float | None) -> list[dict[str, Any]]:
        """The last response has the whole reward."""
        messages = self._after_the_prompt()
        responses = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        rewards = dict.fromkeys(responses[:-1], 0.0) | dict.fromkeys(responses[-1:], reward)
        return [own | {"reward": rewards[index]} if index in rewards else own for index, own in enumerate(messages)]


def _empty(prompt: Prompt) -> Trajectory:
    none = np.zeros(0, np.int32)
    return Trajectory(prompt.tokens, none, none.astype(bool), none.astype(np.float32), none, "stop", prompt.serial)


def _no_response(calls: int) -> CallFailed:
    if calls:
        return CallFailed("it got no response, since each of its calls was refused or abandoned")
    causes = "the endpoint refused its requests, as a warning then says, or its client lacks the base_url and api_key"
    return CallFailed(f"it got no response from the policy. Either {causes}")


def _no_reward(name: str, function: str | None) -> CallFailed:
    missing = "returned no reward" if function else "wrote no reward to $NEMO_RL_REWARD_FILE"
    return CallFailed(f"it {missing}, and there is no env.{name}.reward to score its last response")
