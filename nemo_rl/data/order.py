"""The order of the rows in an epoch, with shuffling and with weighted mixes of data sets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class MixEntry:
    """A data set in a weighted mix. The data sets' rows lie one after another."""

    rows: int
    weight: float


def epoch_order(epoch: int, rows: int, mix: Sequence[MixEntry], seed: int | None) -> NDArray[np.int64]:
    """An epoch is as long as there are rows. In a mix, a data set uses all of its rows before it repeats one."""
    if not mix:
        return np.arange(rows) if seed is None else np.random.default_rng([seed, epoch]).permutation(rows)
    weights = np.array([entry.weight for entry in mix])
    picks, times, first_row = [], [], 0
    # Each data set gives rows at a steady rate. An epoch is the next `rows` of all those picks, in order of time.
    for index, (entry, rate) in enumerate(zip(mix, weights / weights.sum(), strict=True)):
        first, last = int((epoch * rows - len(mix)) * rate), int(((epoch + 1) * rows + len(mix)) * rate)
        numbers = np.arange(max(0, first - 1), last + 2)
        picks.append(np.stack([numbers, first_row + _rows_at(numbers, entry.rows, seed, index)]))
        times.append((numbers + 0.5) / rate)
        first_row += entry.rows
    skipped = sum(int(pick[0, 0]) for pick in picks)
    order = np.argsort(np.concatenate(times), kind="stable")[epoch * rows - skipped :][:rows]
    return np.concatenate(picks, 1)[1, order]


def fair_sample(sizes: Sequence[int], most: int | None) -> list[tuple[int, int]]:
    """Up to `most` rows of data sets that lie one after another, each with its position in one fixed shuffle.

    The data sets get equal shares, and at least a row each. What a small one cannot use goes to the others.
    """
    order = epoch_order(0, sum(sizes), (), seed=0)
    owners = np.searchsorted(np.cumsum(sizes), order, side="right")
    positions, left = list[int](), most or len(order)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        share = min(sizes[index], max(1, left // (len(sizes) - done)))
        positions += np.flatnonzero(owners == index)[:share].tolist()
        left -= share
    return [(position, int(order[position])) for position in sorted(positions)]


def _rows_at(picks: NDArray[np.int64], rows: int, seed: int | None, index: int) -> NDArray[np.int64]:
    if seed is None:
        return picks % rows
    passes = range(picks[0] // rows, picks[-1] // rows + 1)
    shuffled = np.concatenate([np.random.default_rng([seed, index, number]).permutation(rows) for number in passes])
    return shuffled[picks - passes.start * rows]
