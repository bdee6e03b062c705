"""Prompts become groups of rewarded trajectories."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nemo_rl.config import Config
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.failures import Failures
from nemo_rl.environments.score import NONE_APPLIES, Score
from nemo_rl.errors import RunError
from nemo_rl.generation.group import Affinity, Engines
from nemo_rl.records.sampling import Completion, Request, Sampling
from nemo_rl.records.trajectory import Trajectory
from nemo_rl.rollout.agent_episodes import AgentEpisode
from nemo_rl.rollout.episodes import Episode, EpisodeSettings, seeds
from nemo_rl.rollout.inputs import Inputs
from nemo_rl.tracking.timer import Timer

_AnyEpisode = Episode | AgentEpisode


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    trajectories: list[Trajectory]

    @property
    def rewards(self) -> list[float]:
        """The rewards that did not fail."""
        return [trajectory.reward for trajectory in self.trajectories if trajectory.reward is not None]


def by_environment(groups: Sequence[Group]) -> dict[str, list[Group]]:
    names = sorted({group.prompt.example.env_name for group in groups})
    return {name: [group for group in groups if group.prompt.example.env_name == name] for name in names}


@dataclass(frozen=True)
class RolloutRound:
    """Rollouts that are being generated and scored."""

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
    settings: EpisodeSettings
    group_size: int
    seed: tuple[int, int]  # the run's, and which stream of prompts this is
    timer: Timer
    slots: AbstractAsyncContextManager[None] = nullcontext()  # noqa: RUF009  # a group takes one while it runs
    max_steps: int = 1  # of the run, which a reward may ask for

    @classmethod
    def of(cls, config: Config, inputs: Inputs, engines: Engines, timer: Timer) -> "Rollouts":
        policy, grpo = config.policy, config.online
        lengths = policy.generation.max_new_tokens, policy.max_total_sequence_length
        settings = EpisodeSettings(Sampling.of(policy.generation), *lengths, grpo.max_rollout_turns)
        size = grpo.num_generations_per_prompt
        return cls(engines, inputs, settings, size, (grpo.seed, 0), timer, max_steps=grpo.max_num_steps)

    async def collect(self, prompts: Sequence[Prompt]) -> list[Group]:
        return await self.start(prompts).finish(self.timer)

    def start(self, prompts: Sequence[Prompt]) -> RolloutRound:
        generated, left = asyncio.get_running_loop().create_future(), len(prompts) * self.group_size

        def count_down() -> None:
            nonlocal left
            if not (left := left - 1):
                generated.set_result(None)

        groups = asyncio.create_task(self._groups(prompts, count_down))
        groups.add_done_callback(lambda task: task.cancelled() or task.exception())  # the run may end before its step
        return RolloutRound(generated, groups)

    async def _groups(self, prompts: Sequence[Prompt], on_generated: Callable[[], None]) -> list[Group]:
        sizes, environments = Counter(prompt.example.env_name for prompt in prompts), self.inputs.environments
        total = len(prompts) * self.group_size
        failures = {name: Failures(environments[name], count * self.group_size, total) for name, count in sizes.items()}
        groups = await asyncio.gather(*(self._group(prompt, failures, on_generated) for prompt in prompts))
        for of_environment in failures.values():
            of_environment.warn()
        if groups and not any(group.rewards for group in groups):
            cause = f"No response of a batch has a reward: where nothing failed, {NONE_APPLIES}."
            raise RunError(f"{cause}\n  To see what the rewards return, run nemo-rl score.")
        return groups

    async def _generate(self, affinity: Affinity, known: dict[bytes, bytes], request: Request) -> Completion:
        completion = await self.engines.generate(request, affinity=affinity)
        if completion.replay.selections is None:
            return completion
        return replace(completion, replay=completion.replay.interned(len(request.prompt), known))

    async def _group(self, prompt: Prompt, failures: Mapping[str, Failures], on_generated: Callable[[], None]) -> Group:
        example = prompt.example
        environment = self.inputs.environments[example.env_name]
        engine = partial(self._generate, Affinity(), {})
        kind = AgentEpisode if environment.config.has_agent else Episode
        episodes = [
            kind(prompt, seed, self.inputs, self.settings, engine)
            for seed in seeds([*self.seed, prompt.serial], self.group_size)
        ]
        trajectories: dict[_AnyEpisode, Trajectory] = {}

        def record(episode: _AnyEpisode, score: Score) -> None:
            failures[environment.name].note(score, example.place)
            trajectories[episode] = episode.trajectory(score)

        async def score(ended: list[_AnyEpisode]) -> None:
            scores = await environment.score(example, [episode.response() for episode in ended], self.max_steps)
            for episode, of_episode in zip(ended, scores, strict=True):
                record(episode, of_episode)

        async def run(episode: _AnyEpisode) -> None:
            failure = await episode.run()
            on_generated()
            if failure:
                record(episode, Score(failures={"": failure}))
            elif not environment.scores_groups:
                await score([episode])

        async with self.slots:
            await asyncio.gather(*map(run, episodes))
            if unscored := [episode for episode in episodes if episode not in trajectories]:
                await score(unscored)
        return Group(prompt, [trajectories[episode] for episode in episodes])
