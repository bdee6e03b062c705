"""What the first view shows: the newest night, its news, and the grid. It is all that the page parses to open."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

from nemo_rl.dashboard.detail import Recipe, rounded
from nemo_rl.dashboard.regressions import Regression

_LETTERS = {"passed": "p", "unchecked": "u", "outside": "o", "failed": "f", "unfinished": "x"}
_NEWS_FOR, _RETIRED_AFTER, _TREND_RUNS = timedelta(days=7), timedelta(days=30), 30


def overview(recipes: Sequence[Recipe]) -> dict[str, Any]:
    commits: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for recipe in recipes:
        for key, summary in zip(recipe.keys, recipe.runs, strict=True):
            commits[key][summary.run.commit, summary.run.subject] += 1
    keys = sorted(commits, key=lambda key: (key[:10], len(key), key))
    night = max(recipe.runs[-1].run.day for recipe in recipes)
    tonight = [summary.run for recipe in recipes for summary in recipe.runs if summary.run.day == night]
    return {
        "night": str(night),
        "gpu_hours": rounded(sum(run.gpu_hours for run in tonight)),
        "columns": [[key, *commits[key].most_common(1)[0][0]] for key in keys],
        "recipes": [_row(recipe, keys) for recipe in recipes],
        "news": [item for recipe in recipes for own in recipe.regressions if (item := _news(recipe, own, night))],
        "absent": _absent(recipes, night),
    }


def _row(recipe: Recipe, keys: list[str]) -> dict[str, Any]:
    """A letter for each column, in capitals where the config changed."""
    letters = {}
    for index, key in enumerate(recipe.keys):
        letter = _LETTERS[recipe.state(index)]
        letters[key] = letter if recipe.judgements[index].reconfigured_from is None else letter.upper()
    newest = recipe.summary(len(recipe.runs) - 1)
    return {
        "name": recipe.name,
        "cells": "".join(letters.get(key, ".") for key in keys),
        "trend": [rounded(own.levels.get("reward")) for own in recipe.runs[-_TREND_RUNS:]],
        **{name: newest[name] for name in ("key", "state", "levels", "worse")},
    }


def _news(recipe: Recipe, regression: Regression, night: date) -> dict[str, Any] | None:
    began, seen = (recipe.runs[index].run.day for index in (regression.first_bad, regression.last_bad))
    if night - seen > (_RETIRED_AFTER if regression.ending == "open" else _NEWS_FOR):
        return None
    return {
        "recipe": recipe.name,
        "kind": "ended" if regression.ending != "open" else "new" if began == night else "still",
        "ending": regression.ending,
        "runs": regression.last_bad - regression.first_bad + 1,
        "first_bad": recipe.summary(regression.first_bad),
        "last_good": None if regression.last_good is None else recipe.summary(regression.last_good),
    }


def _absent(recipes: Sequence[Recipe], night: date) -> list[str]:
    """Recipes that their suite ran last time, and ran tonight without."""
    nights: dict[str, set[date]] = defaultdict(set)
    for run in (summary.run for recipe in recipes for summary in recipe.runs if summary.run.suite):
        nights[run.suite].add(run.day)
    before = {suite: max(days - {night}, default=None) for suite, days in nights.items() if night in days}
    return [recipe.name for recipe in recipes if before.get((run := recipe.runs[-1].run).suite) == run.day]
