"""The shape of a tree of tokens. It is stored as one array, in runs that each say which earlier token they follow."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_rl.records.trajectory import Sample


class TokenRun(NamedTuple):
    start: int
    stop: int
    parent: int  # the token that `start` follows, or -1


def runs_of(sample: Sample) -> list[TokenRun]:
    """Indices count from the start of the prompt."""
    starts = [0, *(branch.start for branch in sample.branches), len(sample.prompt) + len(sample.response)]
    parents = [-1, *(branch.parent for branch in sample.branches)]
    runs = [TokenRun(start, stop, parent) for (start, stop), parent in zip(pairwise(starts), parents, strict=True)]
    assert runs[0].stop >= len(sample.prompt) and all(-1 <= run.parent < run.start <= run.stop for run in runs), runs
    return [run for run in runs if run.stop > run.start]


def positions_of(runs: Sequence[TokenRun]) -> NDArray[np.int32]:
    """The number of tokens before each on its path."""
    positions = np.zeros(runs[-1].stop if runs else 0, np.int32)
    for start, stop, parent in runs:
        positions[start:stop] = np.arange(stop - start) + (positions[parent] + 1 if parent >= 0 else 0)
    return positions


def paths_to(sample: Sample, labels: NDArray[np.bool_]) -> list[TokenRun]:
    """The runs, cut down to the tokens in `labels`, a mask of the response, and to those before them on their paths."""
    needed, kept = np.concatenate([np.zeros(len(sample.prompt), bool), labels]), []
    for start, stop, parent in reversed(runs_of(sample)):
        if len(found := np.flatnonzero(needed[start:stop])):
            kept.append(TokenRun(start, start + int(found[-1]) + 1, parent))
            if parent >= 0:
                needed[parent] = True
    return kept[::-1]


def depth_first(runs: Sequence[TokenRun]) -> list[TokenRun]:
    """Cuts the runs wherever a branch leaves them, and puts each before all that descend from it.

    The child with the most leaves comes first. A path then lies in at most 1 + log2(leaves) ranges of this order.
    """
    forks, cut = sorted({run.parent + 1 for run in runs}), []
    for start, stop, parent in runs:
        bounds = [start, *forks[bisect_right(forks, start) : bisect_right(forks, stop - 1)], stop]
        cut += [TokenRun(first, last, parent if first == start else first - 1) for first, last in pairwise(bounds)]
    children: dict[int, list[TokenRun]] = {}  # by the token that they follow, the latest first
    leaves: dict[TokenRun, int] = {}
    for run in reversed(cut):
        leaves[run] = sum(leaves[child] for child in children.get(run.stop - 1, ())) or 1
        children.setdefault(run.parent, []).append(run)
    ordered, stack = [], children.get(-1, [])
    while stack:
        ordered.append(run := stack.pop())
        stack += sorted(children.get(run.stop - 1, ()), key=leaves.__getitem__)
    return ordered
