"""Sequence packing: samples of any lengths become flat micro-batches, with no padding between them.

1. Responses to one prompt form a `PrefixGroup`, which holds the prompt once, so that it is computed once.
   A preference pair is always one group, whatever its size, since its loss needs both responses.
   A tree that no micro-batch can hold is split, and each part is a group.
2. Groups whose prompts have a long start in common form a `_Bundle`, and every other group is one by itself.
3. The bundles go to the data-parallel ranks, longest first, each to the rank that has the fewest tokens so far.
4. Each rank's bundles are packed into micro-batches of `max_tokens` by first-fit decreasing. Empty micro-batches
   give every rank the same number, since the ranks run their collectives together.

The sizes here are upper bounds: as a rank builds a micro-batch, it shares every long prefix that it finds in it.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter

from nemo_rl.data import prefix_tree
from nemo_rl.data.assembly import PrefixGroup, assemble
from nemo_rl.data.partition import partition, split_tree
from nemo_rl.records.branches import paths_to
from nemo_rl.records.micro_batch import MicroBatch
from nemo_rl.records.trajectory import Sample

# The end of a prompt fills no block of vLLM's cache, so it is computed for each response, and its choices may differ.
_UNCACHED_TOKENS = 128
# Large bundles spread less evenly over the ranks, so a group joins one only if that saves this share of its tokens.
_LEAST_SAVING = 1 / 8
_Bundle = tuple[list[PrefixGroup], int]  # groups that stay together in one micro-batch, and their tokens


@dataclass(frozen=True)
class Packing:
    """The size of a micro-batch: `max_tokens` with sequence packing, or else `max_samples` samples or pairs."""

    max_tokens: int | None
    max_samples: int | None
    multiple: int = 1  # a micro-batch is padded to a multiple of this many tokens
    longest: int = 0  # the limit on a sequence. A micro-batch has room for one, or for a tree as large.

    @property
    def tree_tokens(self) -> int:
        return max(self.max_tokens or 0, self.longest)

    def may_split(self, sample: Sample) -> bool:
        return bool(sample.branches) and len(sample.prompt) - 1 + len(sample.response) > self.tree_tokens


@dataclass(frozen=True)
class DataParallelShard:
    """One data-parallel rank's samples and their packing. The rank builds the arrays, to spare the driver that work."""

    samples: dict[int, Sample]
    bins: list[list[PrefixGroup]]  # one for each micro-batch
    packing: Packing
    columns: tuple[str, ...]

    def micro_batches(self) -> list[MicroBatch]:
        multiple, matches = self.packing.multiple, bool(self.packing.max_tokens)
        return [assemble(groups, self.samples, self.columns, multiple, matches) for groups in self.bins]


def pack_sequences(samples: Sequence[Sample], packing: Packing, ranks: int) -> list[DataParallelShard]:
    by_rank: list[list[_Bundle]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    bundles = _bundles(list(_prefix_groups(samples, packing, ranks)), samples, packing, ranks)
    for bundle in sorted(bundles, key=itemgetter(1), reverse=True):
        load, rank = loads[0]
        by_rank[rank].append(bundle)
        heapq.heapreplace(loads, (load + bundle[1], rank))
    packed = [_first_fit(bundles, packing) for bundles in by_rank]
    count = max(1, *map(len, packed))
    members = [{i: samples[i] for groups in bins for group in groups for i in group.samples} for bins in packed]
    return [
        DataParallelShard(rank_samples, bins + [[]] * (count - len(bins)), packing, tuple(samples[0].columns))
        for rank_samples, bins in zip(members, packed, strict=True)
    ]


def _prefix_groups(samples: Sequence[Sample], packing: Packing, ranks: int) -> Iterator[PrefixGroup]:
    by_prompt: dict[object, list[int]] = {}
    lengths = [len(sample.prompt) - 1 + len(sample.response) for sample in samples]
    keys: dict[int, bytes] = {}  # by the prompt's id, since a group's samples usually hold one array
    for index, sample in enumerate(samples):
        if sample.branches and packing.may_split(sample):
            yield from _parts(index, sample, packing.tree_tokens)
        elif sample.pair is not None or not packing.max_tokens:
            by_prompt.setdefault(index if sample.pair is None else sample.pair, []).append(index)
        else:
            key = keys.get(id(sample.prompt)) or keys.setdefault(id(sample.prompt), sample.prompt.tobytes())
            # An engine may compute one prompt twice, and choose differently. Each is replayed, so they share nothing.
            choices = sample.replay.key(max(0, len(sample.prompt) - _UNCACHED_TOKENS))
            by_prompt.setdefault((key, choices), []).append(index)
    prefixes = [_shared_tokens(samples, indices) for indices in by_prompt.values()]
    shared = sum(prefix * len(indices) for prefix, indices in zip(prefixes, by_prompt.values(), strict=True))
    per_rank = math.ceil((sum(lengths) - shared) / ranks)  # a larger group is split rather than leave ranks idle
    for prefix, indices in zip(prefixes, by_prompt.values(), strict=True):
        limit = min(packing.max_tokens or 0, prefix + per_rank) if samples[indices[0]].pair is None else math.inf
        group = PrefixGroup([], prefix, prefix)
        for index in indices:
            if group.samples and group.tokens + lengths[index] - prefix > limit:
                group.is_full = True
                yield group
                group = PrefixGroup([], prefix, prefix)
            group.samples.append(index)
            group.tokens += lengths[index] - prefix
        yield group


def _parts(index: int, sample: Sample, limit: int) -> Iterator[PrefixGroup]:
    for labels, tokens in split_tree(sample, limit):
        reach = sum(run.stop for run in paths_to(sample, labels) if not run.start)
        yield PrefixGroup([index], tokens, max(0, min(reach, len(sample.prompt)) - 1), labels)


def _shared_tokens(samples: Sequence[Sample], indices: list[int]) -> int:
    """The prompt is shared up to its first token with different choices, and never its last, whose label differs."""
    first, length = samples[indices[0]].replay, len(samples[indices[0]].prompt) - 1
    start = max(0, length - _UNCACHED_TOKENS)
    return min((first.shared_with(samples[index].replay, start, length) for index in indices[1:]), default=length)


def _bundles(groups: list[PrefixGroup], samples: Sequence[Sample], packing: Packing, ranks: int) -> list[_Bundle]:
    least, bundles = prefix_tree.LEAST_SHARED, [([group], group.tokens) for group in groups]
    by_start: dict[bytes, list[int]] = {}
    for number, group in enumerate(groups if packing.max_tokens else ()):
        if group.prefix - least >= group.tokens * _LEAST_SAVING and not group.is_full:
            by_start.setdefault(samples[group.samples[0]].prompt[:least].tobytes(), []).append(number)
    alike = [number for same in by_start.values() if len(same) > 1 for number in same]
    paths = {number: groups[number].prefix_path(samples[groups[number].samples[0]]) for number in alike}
    alike.sort(key=lambda number: paths[number].tokens.tobytes())
    shared = [0]
    for first, second in pairwise(alike):
        saving = paths[first].shared_with(paths[second]) - least  # a match may end that much early
        shared.append(saving * (saving >= min(groups[first].tokens, groups[second].tokens) * _LEAST_SAVING))
    total = sum(group.tokens for group in groups) - sum(shared)
    for start, stop in pairwise([*(place for place, saving in enumerate(shared) if not saving), len(alike)]):
        common, numbers = min(shared[start + 1 : stop], default=0), alike[start:stop]
        limit = min(packing.max_tokens or 0, common + math.ceil((total - common) / ranks))
        for part in partition([groups[n].tokens for n in numbers], shared[start:stop], limit) if common else ():
            for path in part.paths:
                bundles[numbers[path]] = [], 0
            bundles[numbers[part.paths[0]]] = [groups[numbers[path]] for path in part.paths], part.tokens
    return [bundle for bundle in bundles if bundle[0]]


def _first_fit(bundles: list[_Bundle], packing: Packing) -> list[list[PrefixGroup]]:
    if size := packing.max_samples:
        return [[group for (group,), _ in bundles[start : start + size]] for start in range(0, len(bundles), size)]
    bins: list[list[PrefixGroup]] = []
    room: dict[int, int] = {}  # by bin; bundles come largest first, so a bin that cannot take the last one is dropped
    for groups, tokens in bundles:
        index = next((index for index, free in room.items() if free >= tokens), len(bins))
        if index == len(bins):  # a sequence beyond the limit goes alone
            bins.append([])
        bins[index] += groups
        room[index] = room.get(index, packing.max_tokens or 0) - tokens
        if room[index] < bundles[-1][1]:
            del room[index]
    return bins
