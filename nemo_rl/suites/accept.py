"""`nemo-rl suite accept`: a level outside its band becomes the usual one, which ends the regression."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nemo_rl.errors import UserError
from nemo_rl.suites.dashboard.judgements import Judgement
from nemo_rl.suites.dashboard.recipes import RecipeHistory, judge_recipes
from nemo_rl.suites.dashboard.sources import read_recipes
from nemo_rl.tracking import history

logger = logging.getLogger(__name__)


def accept_levels(folder: Path, names: Sequence[str]) -> None:
    """No recipe is accepted unless all of `names` can be."""
    if not history.files(folder):
        raise UserError(f"{folder}: it is not a history.\n  Give --history the folder that `nemo-rl suite` wrote.")
    recipes = judge_recipes(read_recipes([folder], None))
    outside = {recipe.name: runs for recipe in recipes if (runs := _last_outside(recipe))}
    if others := [name for name in names if name not in outside]:
        raise UserError(
            f"{others[0]}: no such recipe of {folder} is outside its band.\n"
            f"  Name one that is: {', '.join(outside) or 'there is none'}. A check or a crash cannot be accepted."
        )
    for name in names:
        for judgement in outside[name]:
            run, levels = judgement.summary.run, judgement.summary.levels
            history.accept(folder, run)
            accepted = ", ".join(f"{signal} {levels[signal]:.4g}" for signal in judgement.worse)
            logger.info("Accepted for %s, from %s on: %s.", name, run.day, accepted)


def _last_outside(recipe: RecipeHistory) -> list[Judgement]:
    """The newest run of each open regression of a signal."""
    newest = {
        next(index for index in reversed(regression.bad) if not recipe.runs[index].is_accepted)
        for regression in recipe.open_regressions
        if any(fault.kind == "signal" for fault in regression.faults)
    }
    return [recipe.judgements[index] for index in sorted(newest)]
