"""The loss mask is true on the tokens that the policy generated, and false on the environment's replies."""

from functools import cache

import numpy as np
from numpy.typing import NDArray


def loss_mask(lengths: list[int]) -> NDArray[np.bool_]:
    """`lengths` alternates between responses and replies, and starts with a response."""
    if len(lengths) == 1:  # a view, since a new array for each response is a twentieth of the driver's work
        return _trues(1 << lengths[0].bit_length())[: lengths[0]]
    return np.repeat(np.arange(len(lengths)) % 2 == 0, lengths)


@cache
def _trues(length: int) -> NDArray[np.bool_]:
    return np.frombuffer(b"\1" * length, bool)  # which cannot be written to
