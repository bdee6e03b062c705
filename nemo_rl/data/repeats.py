"""Finding equal values among millions, with little more memory than they take."""

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.int64]
_AT_ONCE = 1 << 18


def are_among(values: Values, others: Values) -> NDArray[np.bool_]:
    found, others = np.zeros(len(values), bool), np.sort(others)
    for start in range(0, len(values) if len(others) else 0, _AT_ONCE):
        part = values[start : start + _AT_ONCE]
        found[start : start + _AT_ONCE] = others[np.searchsorted(others, part) % len(others)] == part
    return found


def are_repeats(values: Values) -> NDArray[np.bool_]:
    """For each value, whether an earlier value equals it."""
    ordered = np.sort(values)
    repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    del ordered
    repeats, is_seen = are_among(values, repeated), np.zeros(len(repeated), bool)
    for start in range(0, len(values), _AT_ONCE):
        indices = start + np.flatnonzero(repeats[start : start + _AT_ONCE])
        which, first = np.unique(np.searchsorted(repeated, values[indices]), return_index=True)
        repeats[indices[first]] = is_seen[which]
        is_seen[which] = True
    return repeats
