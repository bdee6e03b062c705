"""Each validation prompt's score on each metric, from which means, intervals and paired differences follow."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import numpy as np

from nemo_rl.data.examples import Example
from nemo_rl.rollout.rollouts import Group, by_environment
from nemo_rl.rollout.scores import reward_values, solved, worst
from nemo_rl.tracking.estimates import Estimate, Scores, difference_estimate, mean_estimate, pass_at_k
from nemo_rl.tracking.metrics import Metrics


@dataclass(frozen=True)
class PromptScores:
    examples: list[Example]
    groups: list[Group | None]  # None: the prompt was too long to be asked
    columns: dict[str, Scores]  # by metric; NaN where it does not apply to the prompt
    ranges: dict[str, tuple[float, float]]  # of the responses' values, widened to include 0 and 1

    @classmethod
    def of(cls, groups: Sequence[Group], overlong: Sequence[Example], ks: Iterable[int]) -> Self:
        """Rewards are unshaped. A failed reward is unsolved and counts as the worst, and so does an overlong prompt."""
        by_env = by_environment(groups)
        groups = [group for own in by_env.values() for group in own]
        examples = [*(group.prompt.example for group in groups), *overlong]
        values = defaultdict[str, dict[int, Sequence[float]]](dict)  # by metric and prompt, those of its responses
        for env in sorted({example.env_name for example in examples}):
            prompts = [index for index, example in enumerate(examples) if example.env_name == env]
            too_long = [example for example in overlong if example.env_name == env]
            for name, rows in _response_values(by_env.get(env, []), too_long).items():
                values[name] |= {index: row for index, row in zip(prompts, rows, strict=True) if row}

        columns = {name: np.full(len(examples), np.nan) for name in values}
        ranges = {}
        for name, own in values.items():
            columns[name][list(own)] = list(map(fmean, own.values()))
            ranges[name] = min([0, *map(min, own.values())]), max([1, *map(max, own.values())])
        if "accuracy" in columns:
            n = len(groups[0].trajectories)
            accuracy = columns["accuracy"]
            counts = np.rint(np.nan_to_num(accuracy) * n).astype(int)
            for k in ks:
                columns[f"pass@{k}"] = np.where(np.isnan(accuracy), np.nan, pass_at_k(n, k)[counts])
                ranges[f"pass@{k}"] = 0, 1
        return cls(examples, [*groups, *[None] * len(overlong)], columns, ranges)

    def by(self, field: str) -> dict[str, Self]:
        """The parts with each `dataset`, or with each `env_name`."""
        names = np.array([getattr(example, field) for example in self.examples])
        return {str(name): self._part(np.flatnonzero(names == name).tolist()) for name in np.unique(names)}

    def estimates(self) -> dict[str, Estimate]:
        return {name: mean_estimate(_known(self.columns[name]), *self.ranges[name]) for name in self._metrics}

    def minus(self, other: Self) -> dict[str, Estimate]:
        """Paired differences from another model's scores on the same prompts."""
        differences = {}
        theirs = set(other._metrics)
        for name in (name for name in self._metrics if name in theirs):
            if len(paired := _known(self.columns[name] - other.columns[name])):
                ends = *self.ranges[name], *other.ranges[name]
                differences[name] = difference_estimate(paired, max(ends) - min(ends))
        return differences

    def counts(self) -> Metrics:
        asked = [group for group in self.groups if group]
        return {
            "prompts": len(asked),
            "dropped_prompts": len(self.groups) - len(asked),
            "verifier_failures": sum(t.reward is None for group in asked for t in group.trajectories),
        }

    @property
    def _metrics(self) -> list[str]:
        """An accuracy needs a verdict on every prompt. Any other metric is a mean over the prompts that have it."""
        return [
            name
            for name, column in self.columns.items()
            if len(_known(column)) >= (len(column) if name.startswith(("accuracy", "pass@")) else 1)
        ]

    def _part(self, prompts: list[int]) -> Self:
        return replace(
            self,
            examples=[self.examples[index] for index in prompts],
            groups=[self.groups[index] for index in prompts],
            columns={name: column[prompts] for name, column in self.columns.items()},
        )


def _response_values(groups: Sequence[Group], overlong: Sequence[Example]) -> dict[str, list[Sequence[float]]]:
    """For one environment: by metric, a row for each group and then for each overlong prompt."""
    responses = [group.trajectories for group in groups]
    missing = worst(t.reward for own in responses for t in own)
    values: dict[str, list[Sequence[float]]] = {}
    values["reward"] = [[missing if t.reward is None else t.reward for t in own] for own in responses]
    values["reward"] += [[missing]] * len(overlong)
    for name, rows in sorted(reward_values(groups).items()):
        datasets = {group.prompt.example.dataset for group, row in zip(groups, rows, strict=True) if row}
        lowest = worst(value for row in rows for value in row)
        values[f"reward/{name}"] = [*rows, *([lowest] * (example.dataset in datasets) for example in overlong)]
    if (verdicts := solved(groups)) is not None:
        values["accuracy"] = [*verdicts, *[[False]] * len(overlong)]
    unasked: list[Sequence[float]] = [[]] * len(overlong)
    values["avg_length"] = [*([len(t.logprobs) for t in own] for own in responses), *unasked]
    values["truncation_rate"] = [*([t.truncated for t in own] for own in responses), *unasked]
    values["all_equal_rate"] = [*([len(set(group.rewards)) <= 1] for group in groups), *unasked]
    return values


def _known(column: Scores) -> Scores:
    return column[~np.isnan(column)]
