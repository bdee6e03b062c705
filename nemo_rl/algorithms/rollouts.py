"""Prompts become groups of rewarded trajectories."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nemo_rl.config.schema.generation import GenerationConfig
from nemo_rl.data.prompts import Prompt
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.environment import Environment, Score
from nemo_rl.errors import RunError
from nemo_rl.generation.group import Engines
from nemo_rl.records.sampling import Completion, Request, Sampling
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


def questions_and_answers(groups: Sequence[Group]) -> list[tuple[str, Trajectory]]:
    return [(group.prompt.example.messages[-1]["content"], own) for group in groups for own in group.trajectories]


@dataclass(frozen=True)
class Rollouts:
    engines: Engines
    environments: Mapping[str, Environment]
    tokenizer: Tokenizer
    sampling: Sampling
    group_size: int
    max_new_tokens: int
    max_total_tokens: int
    seed: tuple[int, int]  # the run's, and which stream of prompts this is
    timer: Timer

    async def collect(self, prompts: Sequence[Prompt]) -> list[Group]:
        with self.timer("generation"):
            completions = await self.engines.generate([self._request(prompt) for prompt in prompts])
        with self.timer("reward_calculation"):
            pairs = [(p, self._trajectory(p, c)) for p, own in zip(prompts, completions, strict=True) for c in own]
            scored = iter(await self._score(pairs))
        return [Group(prompt, [next(scored) for _ in range(self.group_size)]) for prompt in prompts]

    def _request(self, prompt: Prompt) -> Request:
        seeds = np.random.SeedSequence([*self.seed, prompt.serial]).generate_state(self.group_size, np.uint64) >> 1
        room = min(self.max_new_tokens, self.max_total_tokens - len(prompt.tokens))
        return Request(prompt.tokens, tuple(seeds.tolist()), room, self.sampling)

    def _trajectory(self, prompt: Prompt, completion: Completion) -> Trajectory:
        tokens = completion.tokens
        if (largest := tokens.max(initial=0)) >= self.tokenizer.size:
            raise RunError(
                f"The engine sampled token {largest} for {prompt.example.place}, and the tokenizer has only "
                f"{self.tokenizer.size}: that id is in the vocabulary's padding.\n"
                "  A sound model gives it no weight. Check the tokenizer, or lower policy.generation.top_p."
            )
        return Trajectory(
            prompt.tokens,
            tokens,
            written=np.ones(len(tokens), bool),
            logprobs=completion.logprobs,
            versions=np.broadcast_to(np.int32(completion.version), len(tokens)),
            finish_reason=completion.finish_reason,
            group=prompt.serial,
            text=completion.text,
            routes=completion.routes,
        )

    async def _score(self, pairs: list[tuple[Prompt, Trajectory]]) -> list[Trajectory]:
        attempts: dict[str, dict[int, Attempt]] = {}
        for index, (prompt, trajectory) in enumerate(pairs):
            example = prompt.example
            attempt = Attempt(example.messages, trajectory.text, trajectory.finish_reason, example.gold, example.row)
            attempts.setdefault(example.env_name, {})[index] = attempt
        results = await asyncio.gather(
            *(self.environments[name].score([*own.values()]) for name, own in attempts.items())
        )
        scores: dict[int, Score] = {}
        for own, result in zip(attempts.values(), results, strict=True):
            scores.update(zip(own, result, strict=True))
        return [replace(t, reward=scores[i].reward, components=scores[i].components) for i, (_, t) in enumerate(pairs)]
