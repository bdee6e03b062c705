"""What the first view shows: the newest night, its news, and the grid. It is all that the page parses to open."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

from nemo_rl.suites.dashboard.detail import regression_facts, rounded, run_facts
from nemo_rl.suites.dashboard.recipes import RecipeHistory
from nemo_rl.suites.dashboard.regressions import Regression

_LETTERS = {"passed": "p", "unchecked": "u", "running": "r", "outside": "o", "failed": "f", "unfinished": "x"}
_NEWS_FOR, _RETIRED_AFTER, _TREND_RUNS = timedelta(days=7), timedelta(days=30), 30


def overview(recipes: Sequence[RecipeHistory]) -> dict[str, Any]:
    commits: dict[str, Counter[str]] = defaultdict(Counter)
    for recipe in recipes:
        for key, summary in zip(recipe.keys, recipe.runs, strict=True):
            commits[key][summary.run.commit] += 1
    keys = sorted(commits, key=lambda key: (key[:10], len(key), key))
    columns = {key: commits[key].most_common(1)[0][0] for key in keys}
    night = max(recipe.runs[-1].run.day for recipe in recipes)
    tonight = [(own.run, r.state(index)) for r in recipes for index, own in enumerate(r.runs) if own.run.day == night]
    news = [item for recipe in recipes for own in recipe.regressions if (item := _news(recipe, own, night))]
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
    }


def _headline(recipes: Sequence[RecipeHistory], news: list[dict[str, Any]], absent: dict[str, str]) -> dict[str, str]:
    """A recipe counts once, under the first that is true of it."""

    def count(amount: int) -> str:
        return f"{amount} recipe{'s' * (amount != 1)}"

    broke, still = ({item["recipe"] for item in news if item["kind"] == kind} for kind in ("new", "still"))
    groups = {"broke": broke, "still broken": still - broke, "did not run": absent.keys() - still - broke}
    if parts := [f"{count(len(names))} {words}" for words, names in groups.items() if names]:
        return {"text": ", ".join(parts), "mood": "failed"}
    if not any(own.runs[own.order[-1]].run.status == "passed" for own in recipes):
        return {"text": f"{count(len(recipes))}, without checks", "mood": "unchecked"}
    older_failed = any(own.judgements[-1].faults() and own.order[-1] != len(own.runs) - 1 for own in recipes)
    return {"text": "Nothing is broken" + " at the newest commit" * older_failed, "mood": "passed"}


def _row(recipe: RecipeHistory, columns: dict[str, str]) -> dict[str, Any]:
    """A letter for each column, in capitals where the config changed. Its figures are of the newest commit."""
    letters = {}
    for index, key in enumerate(recipe.keys):
        letter = _LETTERS[recipe.state(index)]
        letters[key] = letter if recipe.judgements[index].reconfigured_from is None else letter.upper()
    commits = {key: own.run.commit for key, own in zip(recipe.keys, recipe.runs, strict=True)}
    newest = run_facts(recipe, recipe.order[-1])
    return {
        "name": recipe.name,
        "cells": "".join(letters.get(key, ".") for key in columns),
        "commits": {key: commit for key, commit in commits.items() if commit != columns[key]},
        "older": [recipe.keys[index] for index in recipe.reruns_of_older_commits()],
        "trend": [rounded(own.levels.get("reward")) for own in recipe.runs[-_TREND_RUNS:]],
        **{name: newest[name] for name in ("key", "state", "levels", "worse")},
    }


def _news(recipe: RecipeHistory, regression: Regression, night: date) -> dict[str, Any] | None:
    """A fault is new on the night that first showed it, and not when a rerun traces it to an older commit."""
    if regression.ended_by is None:
        kind = "new" if recipe.runs[min(regression.bad)].run.day == night else "still"
    elif night - recipe.runs[max(*regression.bad, regression.ended_by)].run.day <= _NEWS_FOR:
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
    """Recipes that a suite of theirs has since run without, and the last night of each."""
    days = {recipe.name: {own.run.suite: own.run.day for own in recipe.runs if own.run.suite} for recipe in recipes}
    nights: dict[str, set[date]] = defaultdict(set)
    for run in (summary.run for recipe in recipes for summary in recipe.runs):
        nights[run.suite].add(run.day)
    absent = {}
    for recipe in recipes:
        last = recipe.runs[-1].run.day
        for suite, day in days[recipe.name].items():
            missed = [own for own in nights[suite] if own > day]
            if missed and last < max(missed) and night - min(missed) < _RETIRED_AFTER:
                absent[recipe.name] = str(last)
    return absent
