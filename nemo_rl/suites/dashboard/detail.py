"""What a recipe's view shows: a summary of every run, and curves and responses for a bounded number of them."""

import json
import math
from typing import Any

from nemo_rl.suites.dashboard.folder_detail import every_series, sampled_steps
from nemo_rl.suites.dashboard.recipes import RecipeHistory
from nemo_rl.suites.dashboard.regressions import Regression
from nemo_rl.suites.dashboard.signals import curves, phases
from nemo_rl.suites.dashboard.sources import Summary
from nemo_rl.tracking.digest import Digest, MetricSeries, shortened
from nemo_rl.tracking.status import read_status

RUNS_WITH_CURVES, RUNS_WITH_SAMPLES = 1000, 100  # shared among the recipes, for the newest runs of each
_RECENT_RUNS, _MAX_CHANGES = 30, 40
_NEAR_ONE = ("train/token_mult_prob_error", "train/probs_ratio", "train/sampling_importance_ratio")


def detail(recipe: RecipeHistory, recipe_count: int) -> dict[str, Any]:
    indices = range(len(recipe.runs))
    runs = [run_facts(recipe, index) for index in indices]
    recent = [r for r in recipe.regressions if max(r.bad) in indices[-_RECENT_RUNS:]]
    with_samples = {recipe.order[-1], *indices[-max(RUNS_WITH_SAMPLES // recipe_count, 1) :]}
    with_samples |= _ends(recipe.open_regressions + recent[-1:])
    with_curves = with_samples | _ends(recent) | set(indices[-max(RUNS_WITH_CURVES // recipe_count, 1) :])
    with_curves |= {earlier for index in with_samples for earlier in recipe.reference(index)}
    configs: list[dict[str, str]] = []  # most nights share one
    for index in sorted(with_curves):
        digest = recipe.runs[index].load().digest
        runs[index] |= _curves(digest) | {"reference": [i for i in recipe.reference(index) if i in with_curves]}
        runs[index] |= _to_compare(recipe.runs[index], digest, index in with_samples)
        if (config := {key: _spelled(value) for key, value in digest.settings.items()}) not in configs:
            configs.append(config)
        runs[index]["config"] = configs.index(config)
    for facts, judgement in zip(runs, recipe.judgements, strict=True):
        if judgement.reconfigured_from:
            facts["changes"] = _changes(judgement.reconfigured_from, judgement.summary)
    return {"runs": runs, "configs": configs, "regressions": [regression_facts(recipe, r) for r in recipe.regressions]}


def _ends(regressions: list[Regression]) -> set[int]:
    return {end for r in regressions for end in (r.bad[0], r.last_good) if end is not None}


def _to_compare(summary: Summary, digest: Digest, with_samples: bool) -> dict[str, Any]:
    """A log folder has more to show than a history keeps."""
    folder = summary.log_folder
    series = every_series(folder) if folder else digest.series
    facts: dict[str, Any] = {"metrics": {name: _points(name, curve) for name, curve in series.items()}}
    if with_samples:  # through pydantic's JSON, NaN becomes null
        facts["samples"] = sampled_steps(folder) if folder else json.loads(digest.model_dump_json())["samples"]
    if folder and (status := read_status(folder)):
        facts |= {"last_step": status.last_step, "checkpoint": status.checkpoint, "phase": status.phase}
    return facts


def _points(name: str, curve: MetricSeries) -> dict[str, Any]:
    values = curve.values if name.startswith(_NEAR_ONE) else list(map(rounded, curve.values))
    return {"steps": curve.steps, "values": values}


def _spelled(value: object) -> str:
    """A setting as a recipe spells it."""
    return shortened(value if isinstance(value, str) and value else json.dumps(value, default=str))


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
