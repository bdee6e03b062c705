"""The order of commits. The order of the nights does not give it, as any commit may be run on any night."""

from collections.abc import Iterable

from nemo_rl.suites.dashboard.sources import Summary
from nemo_rl.tracking.history import ABBREVIATED, UNCOMMITTED


def commit_ranks(runs: Iterable[Summary]) -> dict[str, int]:
    """Each commit's rank, oldest first. Commits without an ancestry come first, in the order of their first runs."""
    ages: dict[str, tuple[int, int]] = {}
    for summary in sorted(runs, key=lambda summary: summary.run.when):
        age = (summary.ancestry.committed, summary.ancestry.depth) if summary.ancestry else (0, 0)
        ages[summary.run.commit] = min(age, ages.get(summary.run.commit, age))
    return {commit: rank for rank, commit in enumerate(sorted(ages, key=ages.__getitem__))}


def commit_order(runs: Iterable[Summary], ranks: dict[str, int]) -> list[int]:
    """The indices of `runs`, sorted by commit. A run without a commit follows all that ran before it."""
    run_ranks: list[int] = []
    for summary in runs:
        run_ranks.append(ranks[summary.run.commit] if summary.run.commit else max(run_ranks, default=-1))
    return sorted(range(len(run_ranks)), key=run_ranks.__getitem__)


def contains(later: Summary, earlier: Summary) -> bool:
    """Whether the later run's commit descends from the earlier run's, and is not on another branch."""
    commit = earlier.run.commit[:ABBREVIATED]
    return not (commit and later.ancestry and commit in later.ancestry.lacks)


def supersedes(later: Summary, earlier: Summary) -> bool:
    """Whether the later run can clear the earlier run's fault. A fix that is not committed cannot."""
    is_edited = later.run.commit == earlier.run.commit and later.run.subject == earlier.run.subject + UNCOMMITTED
    return contains(later, earlier) and not is_edited
