"""Which commit is later than which. The order of the nights does not say, as any commit may be run on any night."""

from collections.abc import Iterable

from nemo_rl.suites.dashboard.sources import Summary
from nemo_rl.tracking.history import ABBREVIATED, UNCOMMITTED


def commit_ranks(runs: Iterable[Summary]) -> dict[str, int]:
    """Oldest first. Commits that were recorded without their ancestry lead, in the order in which they first ran."""
    places: dict[str, tuple[int, int]] = {}
    for own in sorted(runs, key=lambda own: own.run.when):
        place = (own.ancestry.committed, own.ancestry.depth) if own.ancestry else (0, 0)
        places[own.run.commit] = min(place, places.get(own.run.commit, place))
    return {commit: rank for rank, commit in enumerate(sorted(places, key=places.__getitem__))}


def commit_order(runs: Iterable[Summary], ranks: dict[str, int]) -> list[int]:
    """Indices of `runs`, which are oldest first. A run without a commit follows all that ran before it."""
    places, newest = [], -1
    for own in runs:
        places.append(ranks[own.run.commit] if own.run.commit else newest)
        newest = max(newest, places[-1])
    return sorted(range(len(places)), key=places.__getitem__)


def contains(later: Summary, earlier: Summary) -> bool:
    """Of two runs in commit order: whether the later one has the commit of the earlier, unlike another branch."""
    commit = earlier.run.commit[:ABBREVIATED]
    return not (commit and later.ancestry and commit in later.ancestry.lacks)


def supersedes(later: Summary, earlier: Summary) -> bool:
    """A fix that was only tried in the working tree leaves its commit as broken as it was."""
    is_edited = later.run.commit == earlier.run.commit and later.run.subject == earlier.run.subject + UNCOMMITTED
    return contains(later, earlier) and not is_edited
