"""What the first view shows: the newest night, the regressions and the grid. The page opens with this alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

from nemo_rl.suites.dashboard.detail import regression_facts, rounded, run_facts
from nemo_rl.suites.dashboard.log_folders import short_names
from nemo_rl.suites.dashboard.recipes import RecipeHistory
from nemo_rl.suites.dashboard.regressions import Regression

_LETTERS = {"passed": "p", "unchecked": "u", "running": "r", "outside": "o", "failed": "f", "unfinished": "x"}
_SHOW_ENDED_FOR = timedelta(days=7)
_RETIRED_AFTER = timedelta(days=30)
_TREND_RUNS = 30


def overview(recipes: Sequence[RecipeHistory]) -> dict[str, Any]:
    commits: dict[str, Counter[str]] = defaultdict(Counter)
    for recipe in recipes:
        for key, summary in zip(recipe.keys, recipe.runs, strict=True):
            commits[key][summary.run.commit] += 1
    keys = sorted(commits, key=lambda key: (key[:10], len(key), key))
    columns = {key: commits[key].most_common(1)[0][0] for key in keys}
    night = max(recipe.runs[-1].run.day for recipe in recipes)
    tonight = [(s.run, r.state(index)) for r in recipes for index, s in enumerate(r.runs) if s.run.day == night]
    news = [item for recipe in recipes for r in recipe.regressions if (item := _news(recipe, r, night))]
    absent = _absent(recipes, night)
    return {
        "night": str(night),
        "headline": _headline(recipes, news, absent),
        "tally": Counter(state for _, state in tonight),
        "commits": Counter((run.commit, run.subject) for run, _ in tonight if run.commit).most_common(),
        "gpu_hours": rounded(sum(run.gpu_hours for run, _ in tonight)),
        "columns": list(columns.items()),
        "recipes": [_row(recipe, columns) for recipe in recipes],
        "news": news,
        "absent": absent,
        "folders": _folders(recipes),
        "has_history": any(summary.log_folder is None for recipe in recipes for summary in recipe.runs),
    }


def _folders(recipes: Sequence[RecipeHistory]) -> list[dict[str, str]]:
    """The runs that are log folders, oldest first."""
    found = sorted(
        (summary.run.started, summary.log_folder, recipe.name, key)
        for recipe in recipes
        for key, summary in zip(recipe.keys, recipe.runs, strict=True)
        if summary.log_folder
    )
    names = short_names({path for _, path, _, _ in found})
    return [{"name": names[path], "path": str(path), "recipe": recipe, "key": key} for _, path, recipe, key in found]


def _headline(recipes: Sequence[RecipeHistory], news: list[dict[str, Any]], absent: dict[str, str]) -> dict[str, str]:
    """A recipe counts once, in the first group that it belongs to."""

    def count(amount: int) -> str:
        return f"{amount} recipe{'s' * (amount != 1)}"

    broke, still = ({item["recipe"] for item in news if item["kind"] == kind} for kind in ("new", "still"))
    groups = {"broke": broke, "still broken": still - broke, "did not run": absent.keys() - still - broke}
    if parts := [f"{count(len(names))} {words}" for words, names in groups.items() if names]:
        return {"text": ", ".join(parts), "mood": "failed"}
    if not any(recipe.runs[recipe.order[-1]].run.status == "passed" for recipe in recipes):
        return {"text": f"{count(len(recipes))}, without checks", "mood": "unchecked"}
    older_failed = any(r.judgements[-1].faults() and r.order[-1] != len(r.runs) - 1 for r in recipes)
    return {"text": "Nothing is broken" + " at the newest commit" * older_failed, "mood": "passed"}


def _row(recipe: RecipeHistory, columns: dict[str, str]) -> dict[str, Any]:
    """A recipe in the grid: a letter a column, capital where the config changed, and the newest commit's levels."""
    letters = {}
    for index, key in enumerate(recipe.keys):
        letter = _LETTERS[recipe.state(index)]
        letters[key] = letter if recipe.judgements[index].reconfigured_from is None else letter.upper()
    commits = {key: summary.run.commit for key, summary in zip(recipe.keys, recipe.runs, strict=True)}
    newest = run_facts(recipe, recipe.order[-1])
    return {
        "name": recipe.name,
        "cells": "".join(letters.get(key, ".") for key in columns),
        "commits": {key: commit for key, commit in commits.items() if commit != columns[key]},
        "older": [recipe.keys[index] for index in recipe.reruns_of_older_commits()],
        "trend": [rounded(s.levels.get("reward", s.levels.get("val_loss"))) for s in recipe.runs[-_TREND_RUNS:]],
        **{name: newest[name] for name in ("key", "state", "levels", "worse")},
    }


def _news(recipe: RecipeHistory, regression: Regression, night: date) -> dict[str, Any] | None:
    """A fault is new on the night that first showed it, and not when a rerun traces it to an older commit."""
    if regression.ended_by is None:
        kind = "new" if recipe.runs[min(regression.bad)].run.day == night else "still"
    elif night - recipe.runs[max(*regression.bad, regression.ended_by)].run.day <= _SHOW_ENDED_FOR:
        kind = "ended"
    else:
        return None
    ends = {"first_bad": regression.bad[0], "last_bad": regression.bad[-1], "last_good": regression.last_good}
    return {
        **regression_facts(recipe, regression),
        **{name: None if index is None else run_facts(recipe, index) for name, index in ends.items()},
        "recipe": recipe.name,
        "kind": kind,
        "runs_since": len(recipe.runs) - 1 - max(regression.bad),
    }


def _absent(recipes: Sequence[RecipeHistory], night: date) -> dict[str, str]:
    """The last night of each recipe that one of its suites has since run without."""
    nights: dict[str, set[date]] = defaultdict(set)
    for run in (summary.run for recipe in recipes for summary in recipe.runs):
        nights[run.suite].add(run.day)
    absent = {}
    for recipe in recipes:
        last = recipe.runs[-1].run.day
        for suite, last_in_suite in {s.run.suite: s.run.day for s in recipe.runs if s.run.suite}.items():
            missed = [day for day in nights[suite] if day > last_in_suite]
            if missed and last < max(missed) and night - min(missed) < _RETIRED_AFTER:
                absent[recipe.name] = str(last)
    return absent
