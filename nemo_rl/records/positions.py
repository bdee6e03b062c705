"""The positions of an episode's tokens, which are not their indices once it has branched."""

import numpy as np

from nemo_rl.records.trajectory import Trajectory


def positions_of(trajectory: Trajectory) -> np.ndarray:
    """For each token of prompt and response, the number of tokens before it on its path."""
    positions = np.arange(size := len(trajectory.prompt) + len(trajectory.response))
    stops = [*(branch.start for branch in trajectory.branches), size][1:]
    for branch, stop in zip(trajectory.branches, stops, strict=True):
        positions[branch.start : stop] += (positions[branch.parent] + 1 if branch.parent >= 0 else 0) - branch.start
    return positions
