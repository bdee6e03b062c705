"""Dividing a tree's paths among micro-batches, so that few tokens are computed twice."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl.records.branches import depth_first, paths_to, positions_of, runs_of
from nemo_rl.records.trajectory import Sample

SEARCHED_PATHS = 10  # the problem contains bin packing, so only a small tree is searched for the very best


@dataclass
class Part:
    paths: list[int]
    tokens: int


def partition(lengths: Sequence[int], shared: Sequence[int], limit: int) -> list[Part]:
    """Parts of at most `limit` tokens, though a longer path goes alone. Paths that share the most are joined first.

    The paths are in depth-first order, and `shared[i]` of path i's tokens are also those of the path before it.
    """
    forks: list[tuple[int, list[Part]]] = []  # those of the current path, each with its depth and its parts so far
    for path, (length, depth) in enumerate(zip(lengths, [*shared[1:], -1], strict=True)):
        parts = [Part([path], length)]
        while forks and forks[-1][0] > depth:
            prefix, earlier = forks.pop()
            parts = _best_fit(earlier + parts, prefix, limit)
        if forks and forks[-1][0] == depth:
            forks[-1][1].extend(parts)
        else:
            forks.append((depth, parts))
    return parts


def _best_fit(parts: list[Part], prefix: int, limit: int) -> list[Part]:
    joined: list[Part] = []
    room: list[tuple[int, int]] = []  # ascending, each with its index in `joined`
    for part in sorted(parts, key=lambda part: -part.tokens):
        if (place := bisect_left(room, (part.tokens - prefix, 0))) < len(room):
            _, index = room.pop(place)
            joined[index].paths += part.paths
            joined[index].tokens += part.tokens - prefix
        else:
            index = len(joined)
            joined.append(part)
        insort(room, (limit - joined[index].tokens, index))
    return joined


def best_partition(lengths: Sequence[int], shared: Sequence[int], limit: int) -> list[Part]:
    """Improves on `partition` by branch and bound, to the fewest tokens that are possible."""
    best = partition(lengths, shared, limit)
    least = sum(part.tokens for part in best) - sum(lengths) + sum(shared)  # of the tokens that are computed again

    def search(path: int, parts: list[Part], repeated: int) -> None:
        nonlocal best, least
        if path == len(lengths):
            best, least = parts, repeated
            return
        for index, part in enumerate([*parts, Part([], 0)]):
            common = min(shared[part.paths[-1] + 1 : path + 1]) if part.paths else 0
            tokens, cost = part.tokens + lengths[path] - common, repeated + shared[path] - common
            if cost < least and (tokens <= limit or not part.paths):
                search(path + 1, [*parts[:index], Part([*part.paths, path], tokens), *parts[index + 1 :]], cost)

    search(0, [], 0)
    return best


def split_tree(sample: Sample, limit: int) -> Iterator[tuple[NDArray[np.bool_], int]]:
    """Each part's labels, as a mask of the response, and its number of tokens. Every label is in one part."""
    runs, positions = depth_first(paths_to(sample, sample.loss_mask)), positions_of(runs_of(sample))
    by_end, forks = {run.stop - 1: run for run in runs}, {run.parent for run in runs}
    leaves = [index for index, run in enumerate(runs) if run.stop - 1 not in forks]
    if not leaves:
        yield sample.loss_mask, 0
        return
    # A path's last token is no input, and the token at a fork is an input once for each child.
    lengths = [int(positions[runs[leaf].stop - 1]) for leaf in leaves]
    shared = [0, *(max(0, int(positions[runs[leaf + 1].start]) - 1) for leaf in leaves[:-1])]
    for part in (best_partition if len(leaves) <= SEARCHED_PATHS else partition)(lengths, shared, limit):
        mask = np.zeros(len(positions), bool)
        for path in part.paths:
            end = runs[leaves[path]].stop - 1
            while run := by_end.pop(end, None):  # an earlier path has taken the rest
                mask[run.start : run.stop] = True
                end = run.parent
        yield mask[len(sample.prompt) :] & sample.loss_mask, part.tokens
