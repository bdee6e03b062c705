"""Prompts become groups of rewarded trajectories."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nemo_rl.algorithms.episodes import Episode
from nemo_rl.algorithms.inputs import Inputs
from nemo_rl.config.schema.generation import GenerationConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.environment import Environment, Failures
from nemo_rl.environments.errors import CallFailed
from nemo_rl.errors import RunError
from nemo_rl.generation.group import Affinity, Engines
from nemo_rl.records.reasoning import opening_of
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.records.trajectory import Trajectory
from nemo_rl.tracking.timer import Timer


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    trajectories: list[Trajectory]

    @property
    def rewards(self) -> list[float]:
        """Of the trajectories whose verifier answered."""
        return [trajectory.reward for trajectory in self.trajectories if trajectory.reward is not None]


def sampling_of(config: GenerationConfig) -> Sampling:
    return Sampling(config.temperature, config.top_p, config.top_k)


def by_environment(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """A dump does not say which environment a group had."""
    names = sorted({group.prompt.example.env_name for group in groups} - {""})
    return {name: [group for group in groups if group.prompt.example.env_name == name] for name in names}


def questions_and_answers(groups: Sequence[Group]) -> list[tuple[str, Trajectory]]:
    return [(group.prompt.example.messages[-1]["content"], own) for group in groups for own in group.trajectories]


@dataclass(frozen=True)
class Round:
    """Rollouts that are under way."""

    generated: asyncio.Future[None]
    groups: asyncio.Task[list[Group]]

    async def finish(self, timer: Timer, phase: str = "generation") -> list[Group]:
        with timer(phase):
            either: list[asyncio.Future[Any]] = [self.generated, self.groups]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        with timer("reward_calculation"):
            return await self.groups


@dataclass(frozen=True)
class Rollouts:
    engines: Engines
    inputs: Inputs
    sampling: Sampling
    group_size: int
    max_new_tokens: int  # in a turn
    max_total_tokens: int
    max_turns: int
    seed: tuple[int, int]  # the run's, and which stream of prompts this is
    timer: Timer
    slots: AbstractAsyncContextManager[None] = nullcontext()  # noqa: RUF009  # a group takes one while it runs

    async def collect(self, prompts: Sequence[Prompt]) -> list[Group]:
        return await self.start(prompts).finish(self.timer)

    def start(self, prompts: Sequence[Prompt]) -> Round:
        generated, left = asyncio.get_running_loop().create_future(), len(prompts) * self.group_size

        def count_down() -> None:
            nonlocal left
            if not (left := left - 1):
                generated.set_result(None)

        groups = asyncio.create_task(self._groups(prompts, count_down))
        groups.add_done_callback(lambda own: own.cancelled() or own.exception())  # the run may end before its step
        return Round(generated, groups)

    async def _groups(self, prompts: Sequence[Prompt], on_generated: Callable[[], None]) -> list[Group]:
        sizes, environments = Counter(prompt.example.env_name for prompt in prompts), self.inputs.environments
        total = len(prompts) * self.group_size
        failures = {name: Failures(environments[name], count * self.group_size, total) for name, count in sizes.items()}
        groups = await asyncio.gather(*(self._group(prompt, failures, on_generated) for prompt in prompts))
        for own in failures.values():
            own.warn()
        return groups

    async def _group(self, prompt: Prompt, failures: Mapping[str, Failures], on_generated: Callable[[], None]) -> Group:
        environment, affinity = self.inputs.environments[prompt.example.env_name], Affinity()

        async def run(seed: int) -> Trajectory:
            episode = Episode(prompt)
            try:
                try:
                    attempt = await self._play(episode, seed, environment, affinity)
                finally:
                    on_generated()
                episode.components.update(await environment.final_reward(attempt))
            except CallFailed as error:
                failures[environment.name].note(error, prompt.example.place)
                return episode.trajectory(is_scored=False)
            return episode.trajectory(is_scored=True)

        async with self.slots:
            return Group(prompt, await asyncio.gather(*map(run, _seeds([*self.seed, prompt.serial], self.group_size))))

    async def _play(self, episode: Episode, seed: int, environment: Environment, affinity: Affinity) -> Attempt:
        """Its last attempt."""
        for turn in range(1, self.max_turns + 1):
            attempt = await self._respond(episode, _seeds([seed, turn], 1)[0] if turn > 1 else seed, affinity)
            if calls := self.inputs.call_readers[environment.name](attempt.response):
                attempt = replace(attempt, tool_calls=calls)
                mistakes = sum(environment.toolbox.mistake_in(call) is not None for call in calls)
                episode.counts.update(tool_calls=len(calls), invalid_tool_calls=mistakes)
            reply = await environment.answer(attempt, turn == self.max_turns)
            episode.components.update(reply.reward)  # type: ignore[arg-type]
            if not reply.messages or turn == self.max_turns:
                break
            last_token = int(episode.responses[-1].tokens[-1])
            tokens = self.inputs.tokenizer.between_turns(last_token, reply.messages, environment.name)
            if len(episode.context) + len(tokens) >= self.max_total_tokens:
                episode.is_out_of_room = True
                break
            episode.go_on(reply, tokens)
        return attempt

    async def _respond(self, episode: Episode, seed: int, affinity: Affinity) -> Attempt:
        context, strings, size = episode.context, episode.reply.stop_strings, self.inputs.tokenizer.size
        room = min(self.max_new_tokens, self.max_total_tokens - len(context))
        request = Request(context, seed, room, self.sampling, None if strings is None else tuple(strings))
        completion = await self.engines.generate(request, affinity)
        opening = opening_of(self.inputs.tokenizer.hf, context)
        episode.responses.append(replace(completion, text=opening + completion.text) if opening else completion)
        if (largest := completion.tokens.max(initial=0)) >= size:
            raise RunError(
                f"The engine sampled token {largest} for {episode.prompt.example.place}, and the tokenizer has only "
                f"{size}: that id is in the vocabulary's padding.\n"
                "  A sound model gives it no weight. Check the tokenizer, or lower policy.generation.top_p."
            )
        return episode.attempt()


def _seeds(entropy: list[int], count: int) -> list[int]:
    return list((np.random.SeedSequence(entropy).generate_state(count, np.uint64) >> 1).tolist())
