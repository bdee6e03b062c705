"""The columns of a dump that hold the sampler's choices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nemo_rl.records.replay import KeptSets, Replay, Selections
from nemo_rl.records.trajectory import Tokens


def replay_cells(replay: Replay, previous: Replay) -> dict[str, Any]:
    """A selection that the previous row has too is null, so a group's prompt is stored once."""
    cells: dict[str, Any] = {}
    if replay.routed_experts is not None:
        cells["routes"] = replay.routed_experts.ravel().astype(np.uint16)
    if sets := replay.kept_sets:
        cells |= {"kept_tokens": sets.tokens, "kept_sizes": sets.sizes}
    if (selections := replay.selections) is not None:
        cells["selections"] = np.where(selections == _aligned(previous, len(selections)), np.array(None), selections)
    return cells


def replay_of(
    cell: Callable[[str], Any], tokens: int, labels: Tokens, route_shape: list[int] | None, previous: Replay
) -> Replay:
    """Raises a ValueError if the cells do not fit a sequence with `tokens` inputs and these labels."""
    routes, selections, kept, sizes = map(cell, ("routes", "selections", "kept_tokens", "kept_sizes"))
    if routes is not None:
        routes = routes.reshape(tokens, *route_shape or ())
    if selections is not None:
        selections = np.where(np.equal(selections, np.array(None)), _aligned(previous, len(selections)), selections)
        if len(selections) != tokens or None in selections:
            raise ValueError(f"in group {cell('group')}, a response lacks the selections of some tokens")
    sets = None if kept is None and sizes is None else KeptSets(kept, sizes)
    if sets and (kept is None or sizes is None or not sets.are_of(labels)):
        raise ValueError(f"in group {cell('group')}, the kept sets are not those of a response's tokens")
    return Replay(routes, selections, sets)


def _aligned(replay: Replay, tokens: int) -> Selections:
    """Its first selections, filled up with None."""
    rows = np.full(tokens, None)
    if replay.selections is not None:
        rows[: len(replay.selections)] = replay.selections[:tokens]
    return rows
