"""What a recipe's view shows: a summary of every run, and curves and responses for a bounded number of them."""

import json
import math
from typing import Any

from nemo_rl.suites.dashboard.recipes import RecipeHistory
from nemo_rl.suites.dashboard.regressions import Regression
from nemo_rl.suites.dashboard.signals import curves, phases
from nemo_rl.suites.dashboard.sources import Summary
from nemo_rl.tracking.digest import Digest, shortened

RUNS_WITH_CURVES, RUNS_WITH_SAMPLES = 1000, 100  # shared among the recipes, for the newest runs of each
_RECENT_RUNS, _MAX_CHANGES = 30, 40


def detail(recipe: RecipeHistory, recipe_count: int) -> dict[str, Any]:
    indices = range(len(recipe.runs))
    runs = [run_facts(recipe, index) for index in indices]
    recent = [r for r in recipe.regressions[-1:] if max(r.bad) in indices[-_RECENT_RUNS:]]
    ends = {end for r in recipe.open_regressions + recent for end in (r.bad[0], r.last_good) if end is not None}
    with_samples = {*ends, recipe.order[-1], *indices[-max(RUNS_WITH_SAMPLES // recipe_count, 1) :]}
    with_curves = with_samples | set(indices[-max(RUNS_WITH_CURVES // recipe_count, 1) :])
    with_curves |= {earlier for index in with_samples for earlier in recipe.reference(index)}
    for index in sorted(with_curves):
        digest = recipe.runs[index].load().digest
        runs[index] |= _curves(digest) | {"reference": [i for i in recipe.reference(index) if i in with_curves]}
        if index in with_samples:
            runs[index]["samples"] = [json.loads(step.model_dump_json()) for step in digest.samples]  # NaN becomes null
    for facts, judgement in zip(runs, recipe.judgements, strict=True):
        if judgement.reconfigured_from:
            facts["changes"] = _changes(judgement.reconfigured_from, judgement.summary)
    return {"runs": runs, "regressions": [regression_facts(recipe, r) for r in recipe.regressions]}


def run_facts(recipe: RecipeHistory, index: int) -> dict[str, Any]:
    summary, judgement = recipe.runs[index], recipe.judgements[index]
    return summary.run.model_dump(mode="json", exclude={"recipe", "night"}) | {
        "key": recipe.keys[index],
        "state": recipe.state(index),
        "levels": {name: rounded(level) for name, level in summary.levels.items()},
        "bands": {name: list(map(rounded, (b.low, b.usual, b.high))) for name, b in judgement.bands.items()},
        "worse": list(judgement.worse),
        "reconfigured": judgement.reconfigured_from is not None,
        **({"first_nan": summary.first_nan} if summary.first_nan else {}),
    }


def regression_facts(recipe: RecipeHistory, regression: Regression) -> dict[str, Any]:
    good = regression.last_good
    return vars(regression) | {
        "faults": [fault._asdict() for fault in regression.faults],
        "changes": [] if good is None else _changes(recipe.runs[good], recipe.runs[regression.bad[0]]),
    }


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


def _changes(earlier: Summary, later: Summary) -> list[list[str]]:
    """[key, before, after] for each changed setting. A run that died before it stored its config has none."""
    if len({earlier.run.config_hash, later.run.config_hash} - {""}) < 2:
        return []
    before, after = (summary.load().digest.settings for summary in (earlier, later))
    changed = [key for key in before | after if before.get(key, ...) != after.get(key, ...)]
    rows = [[key, *(shortened(str(side.get(key, "not set"))) for side in (before, after))] for key in changed]
    more = len(rows) - _MAX_CHANGES
    return rows if more <= 0 else [*rows[:_MAX_CHANGES], [f"and {more} more", "", ""]]
