"""What a recipe's view shows: a summary of every run, and curves and responses for a bounded number of them."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl.dashboard.regressions import Judgement, Regression, is_bad, judge
from nemo_rl.dashboard.signals import curves, phases
from nemo_rl.dashboard.sources import Summary
from nemo_rl.tracking.digest import Digest, shortened

RUNS_WITH_CURVES, RUNS_WITH_SAMPLES = 1000, 100  # shared among the recipes, for the newest runs of each
_REFERENCE_RUNS, _RECENT_RUNS, _MOST_CHANGES = 10, 30, 40


@dataclass(frozen=True)
class Recipe:
    name: str
    runs: Sequence[Summary]
    keys: list[str]  # of each run's column: its night, and a number from the second run of a night on
    judgements: list[Judgement]
    regressions: list[Regression]

    @classmethod
    def of(cls, name: str, runs: Sequence[Summary]) -> "Recipe":
        keys, repeat = [], 0
        for index, summary in enumerate(runs):
            repeat = repeat + 1 if index and runs[index - 1].run.day == summary.run.day else 1
            keys.append(f"{summary.run.day}" + (f".{repeat}" if repeat > 1 else ""))
        return cls(name, runs, keys, *judge(runs))

    def state(self, index: int) -> str:
        summary = self.runs[index]
        return "outside" if self.judgements[index].worse and not is_bad(summary) else summary.run.status

    def reference(self, index: int) -> list[int]:
        """The healthy runs whose curves are drawn behind this one's. A new config is shown against the one before."""
        healthy = [earlier for earlier in range(index) if self.state(earlier) in ("passed", "unchecked")]
        for like in (index, *healthy[-1:]):
            config = self.runs[like].run.config_hash
            if alike := [earlier for earlier in healthy if self.runs[earlier].run.config_hash == config]:
                return alike[-_REFERENCE_RUNS:]
        return []

    def summary(self, index: int) -> dict[str, Any]:
        summary, judgement = self.runs[index], self.judgements[index]
        return summary.run.model_dump(mode="json", exclude={"recipe", "night"}) | {
            "key": self.keys[index],
            "state": self.state(index),
            "levels": {name: rounded(level) for name, level in summary.levels.items()},
            "bands": {name: list(map(rounded, (b.low, b.usual, b.high))) for name, b in judgement.bands.items()},
            "worse": judgement.worse,
            "reconfigured": judgement.reconfigured_from is not None,
        }


def detail(recipe: Recipe, recipes: int) -> dict[str, Any]:
    indices = range(len(recipe.runs))
    runs = [recipe.summary(index) for index in indices]
    turning_points = {
        index
        for regression in recipe.regressions[-1:]
        for index in (regression.first_bad, regression.last_good)
        if index is not None and regression.last_bad in indices[-_RECENT_RUNS:]
    }
    with_samples = turning_points | set(indices[-max(RUNS_WITH_SAMPLES // recipes, 1) :])
    with_curves = with_samples | set(indices[-max(RUNS_WITH_CURVES // recipes, 1) :])
    with_curves |= {earlier for index in with_samples for earlier in recipe.reference(index)}
    for index in sorted(with_curves):
        digest = recipe.runs[index].load().digest
        runs[index] |= _curves(digest) | {"reference": [i for i in recipe.reference(index) if i in with_curves]}
        if index in with_samples:
            runs[index]["samples"] = [json.loads(step.model_dump_json()) for step in digest.samples]  # NaN becomes null
    for index, judgement in enumerate(recipe.judgements):
        if (before := judgement.reconfigured_from) is not None:
            runs[index]["changes"] = _changes(*(recipe.runs[own].load().digest.settings for own in (before, index)))
    return {"runs": runs, "regressions": list(map(vars, recipe.regressions))}


def rounded(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None


def _curves(digest: Digest) -> dict[str, Any]:
    return {
        "curves": {
            name: {"steps": curve.steps, "values": list(map(rounded, curve.values))}
            for name, curve in curves(digest.series).items()
        },
        "phases": {name: list(map(rounded, seconds)) for name, seconds in phases(digest.series).items()},
        "on_gpus": "performance/gpu_memory_gb" in digest.series,
    }


def _changes(before: dict[str, Any], after: dict[str, Any]) -> list[list[str]]:
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    rows = [[key, *(shortened(str(own.get(key, "not set"))) for own in (before, after))] for key in changed]
    more = len(rows) - _MOST_CHANGES
    return rows if more <= 0 else [*rows[:_MOST_CHANGES], [f"and {more} more", "", ""]]
