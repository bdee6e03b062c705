"""One episode: the policy's responses, and the environment's replies between them. Tokens are only ever appended."""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from nemo_rl.config.import_paths import import_function
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.attempt import NO_REPLY, Attempt, Reply
from nemo_rl.environments.errors import CallFailed, blaming
from nemo_rl.environments.rewards import EndedEpisode
from nemo_rl.environments.score import Score
from nemo_rl.environments.values import as_components, as_reply
from nemo_rl.errors import RunError
from nemo_rl.records.reasoning import opening_of
from nemo_rl.records.replay import NO_REPLAY
from nemo_rl.records.sampling import Completion, Request, Sampling
from nemo_rl.records.trajectory import Tokens, Trajectory
from nemo_rl.rollout.inputs import Inputs
from nemo_rl.rollout.loss_mask import loss_mask


async def run_episode(episode: "Episode") -> None:
    """The default episode runner: the policy and the environment take turns until either has no more to say."""
    while True:
        attempt = await episode.generate()
        if not episode.append(await episode.step(attempt)):
            return


@dataclass(frozen=True)
class EpisodeSettings:
    sampling: Sampling
    max_new_tokens: int  # in a turn
    max_total_tokens: int
    max_turns: int


@dataclass(slots=True)
class _Turn:
    place: int  # of its response among the episode's messages
    reward: float = 0


class Episode:
    """An episode runner calls `generate`, `step` and `append`. The reward then scores the last attempt."""

    def __init__(
        self,
        prompt: Prompt,
        seed: int,
        inputs: Inputs,
        settings: EpisodeSettings,
        engine: Callable[[Request], Awaitable[Completion]],
    ) -> None:
        self._prompt, self._seed, self._inputs, self._settings, self._engine = prompt, seed, inputs, settings, engine
        self._environment = inputs.environments[prompt.example.env_name]
        self._responses: list[Completion] = []
        self._replay = NO_REPLAY  # of all turns so far
        self._replies: list[Tokens] = []  # what follows each response but the last
        self._history: list[dict[str, Any]] = []
        self._last_reply = NO_REPLY
        self._rewards, self._counts = Counter[str](), Counter[str]()
        self._turns: list[_Turn] = []
        self._is_out_of_room = False
        self.attempt: Attempt | None = None  # the last

    async def generate(self) -> Attempt:
        """Samples the policy's next response."""
        if len(self._responses) > len(self._replies):
            raise ValueError("generate() must follow an append() that returned True")
        settings, tokenizer, example = self._settings, self._inputs.tokenizer, self._prompt.example
        context, turn, strings = self._context, len(self._responses) + 1, self._last_reply.stop_strings
        seed = seeds([self._seed, turn], 1)[0] if turn > 1 else self._seed
        room = min(settings.max_new_tokens, settings.max_total_tokens - len(context))
        request = Request(context, seed, room, settings.sampling, None if strings is None else tuple(strings))
        response = await self._engine(request)
        if (largest := response.tokens.max(initial=0)) >= tokenizer.size:
            raise RunError(
                f"The engine sampled token {largest} for {example.place}, and the tokenizer has only "
                f"{tokenizer.size}: that id is in the vocabulary's padding.\n"
                "  A sound model gives it no weight. Check the tokenizer, or lower policy.generation.top_p."
            )
        if opening := opening_of(tokenizer.hf, context):
            response = replace(response, text=opening + response.text)
        self._replay = self._replay.continued_by(response.replay) if self._responses else response.replay
        self._responses.append(replace(response, replay=NO_REPLAY))
        self._turns.append(_Turn(len(self._history)))
        if calls := self._inputs.call_readers[example.env_name](response.text):
            mistakes = sum(self._environment.toolbox.mistake_in(call) is not None for call in calls)
            self._counts.update(tool_calls=len(calls), invalid_tool_calls=mistakes)
        history, state, reason = list(self._history), self._last_reply.state, response.finish_reason
        self.attempt = Attempt(
            example.messages, response.text, reason, example.gold, example.row, history, calls, state
        )
        return self.attempt

    async def step(self, attempt: Attempt) -> Reply:
        """The environment's reply: the results of the tools that were called, or what its `step` function returns."""
        return await self._environment.answer(attempt, len(self._responses) == self._settings.max_turns)

    def append(self, reply: Reply) -> bool:
        """Adds the reply's reward, and its messages if another turn is allowed and fits. Returns whether they were."""
        if len(self._responses) == len(self._replies):
            raise ValueError("append() must follow a generate()")
        if reply is NO_REPLY:
            return False
        last = self._responses[-1]
        rewards = as_components(as_reply(reply).reward)
        self._rewards.update(rewards)
        self._turns[-1].reward += sum(rewards.values())
        if not reply.messages or len(self._responses) == self._settings.max_turns:
            return False
        tokens = self._inputs.tokenizer.between_turns(int(last.tokens[-1]), reply.messages, self._environment.name)
        self._is_out_of_room = len(self._context) + len(tokens) >= self._settings.max_total_tokens
        if not self._is_out_of_room:
            self._history += [{"role": "assistant", "content": last.text}, *reply.messages]
            self._replies.append(tokens)
            self._last_reply = reply
        return not self._is_out_of_room

    async def run(self) -> CallFailed | None:
        """Returns the failure of a step or a tool, if one ended the episode."""
        key, path = f"env.{self._environment.name}.episode_runner", self._environment.config.episode_runner
        try:
            with blaming(key) if path else nullcontext():
                await (import_function(path) if path else run_episode)(self)
        except CallFailed as failure:
            return failure
        finally:
            self._finish()
        if not self.attempt:
            raise RunError(f"{key} returned without a response to train on.\n  It must await episode.generate().")
        return None

    def _finish(self) -> None:
        """A runner may end on a reply, which nothing is trained on."""
        if self._replies and len(self._replies) == len(self._responses):
            self._replies.pop()
            del self._history[self._turns[-1].place :]

    def response(self) -> EndedEpisode:
        assert self.attempt
        last = self._responses[-1]
        tokens = np.concatenate(self._parts()) if self._replies else last.tokens
        return EndedEpisode(self.attempt, self._rewards, tokens, int(last.versions[-1]))

    def trajectory(self, score: Score) -> Trajectory:
        last = self._responses[-1]
        trajectory = Trajectory(
            prompt=self._prompt.tokens,
            response=last.tokens,
            loss_mask=loss_mask([len(last.tokens)]),
            logprobs=last.logprobs,
            versions=last.versions,
            finish_reason="length" if self._is_out_of_room else last.finish_reason,
            group=self._prompt.serial,
            text="".join(f"{message['content']}\n" for message in self._history) + last.text,
            replay=self._replay,
            counts=self._counts,
            **score.fields(),
        )
        return self._with_earlier_turns(trajectory) if self._replies else trajectory

    @property
    def _context(self) -> Tokens:
        return np.concatenate([self._prompt.tokens, *self._parts()]) if self._responses else self._prompt.tokens

    def _with_earlier_turns(self, trajectory: Trajectory) -> Trajectory:
        parts = self._parts()
        return replace(
            trajectory,
            response=np.concatenate(parts),
            loss_mask=loss_mask(list(map(len, parts))),
            logprobs=np.concatenate([response.logprobs for response in self._responses]),
            versions=np.concatenate([response.versions for response in self._responses]),
            messages=self._messages(trajectory.reward),
        )

    def _messages(self, total: float | None) -> list[dict[str, Any]]:
        """The last turn gets what the episode earned at its end too, so the turns' rewards add up to `total`."""
        messages = [dict(message) for message in self._history]
        for turn in self._turns[:-1]:
            messages[turn.place]["reward"] = turn.reward
        last = None if total is None else round(total - sum(turn.reward for turn in self._turns[:-1]), 12)
        return [*messages, {"role": "assistant", "content": self._responses[-1].text, "reward": last}]

    def _parts(self) -> list[Tokens]:
        pairs = zip_longest((response.tokens for response in self._responses), self._replies)
        return [part for pair in pairs for part in pair if part is not None]


def seeds(entropy: list[int], count: int) -> list[int]:
    return list((np.random.SeedSequence(entropy).generate_state(count, np.uint64) >> 1).tolist())
