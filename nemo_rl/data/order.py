"""Which row comes at each place of an epoch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Share:
    """A data set in a weighted mix. The data sets' rows lie one after another."""

    rows: int
    weight: float


def epoch_order(epoch: int, rows: int, mix: Sequence[Share], seed: int | None) -> NDArray[np.int64]:
    """An epoch has as many places as there are rows. In a mix, a data set uses all its rows before it repeats one."""
    if not mix:
        return np.arange(rows) if seed is None else np.random.default_rng([seed, epoch]).permutation(rows)
    weights, draws, times, first_row = np.array([share.weight for share in mix]), [], [], 0
    # Each data set draws at its own steady pace, and the epoch is the next so many draws in order of time.
    for index, (share, pace) in enumerate(zip(mix, weights / weights.sum(), strict=True)):
        numbers = np.arange(
            max(0, int((epoch * rows - len(mix)) * pace) - 1), int(((epoch + 1) * rows + len(mix)) * pace) + 2
        )
        draws.append(np.stack([numbers, first_row + _rows_at(numbers, share.rows, seed, index)]))
        times.append((numbers + 0.5) / pace)
        first_row += share.rows
    skipped = sum(int(own[0, 0]) for own in draws)
    order = np.argsort(np.concatenate(times), kind="stable")[epoch * rows - skipped :][:rows]
    return np.concatenate(draws, 1)[1, order]


def _rows_at(draws: NDArray[np.int64], rows: int, seed: int | None, index: int) -> NDArray[np.int64]:
    if seed is None:
        return draws % rows
    passes = range(draws[0] // rows, draws[-1] // rows + 1)
    shuffled = np.concatenate([np.random.default_rng([seed, index, own]).permutation(rows) for own in passes])
    return shuffled[draws - passes.start * rows]
