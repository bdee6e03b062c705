"""Sequence packing: samples of any lengths become flat micro-batches, with no padding between them.

1. Responses to one prompt form a `_PrefixGroup`, which holds the prompt once, so that it is computed once.
   A preference pair is always one group, whatever its size, since its loss needs both responses.
2. The groups go to the data-parallel ranks, longest first, each to the rank that has the fewest tokens so far.
3. Each rank's groups are packed into micro-batches of `max_tokens` by first-fit decreasing. Empty micro-batches
   give every rank the same number, since the ranks run their collectives together.

A micro-batch is [prompt A][response A1][response A2][prompt B][response B1]..., and each bracket is a `Segment`.
A response attends only to itself and to its prompt, and its positions continue from the prompt's.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl.records.micro_batch import MicroBatch, Segment
from nemo_rl.records.trajectory import Sample

# The end of a prompt fills no block of vLLM's cache, so it is computed for each response, and may be routed otherwise.
_UNCACHED_TOKENS = 128


@dataclass(frozen=True)
class Packing:
    """The size of a micro-batch: `max_tokens` with sequence packing, or else `max_samples` samples or pairs."""

    max_tokens: int | None
    max_samples: int | None
    multiple: int = 1  # a micro-batch is padded to a multiple of this many tokens


@dataclass
class _PrefixGroup:
    """Samples that share a prompt, and stay together in one micro-batch."""

    samples: list[int]
    tokens: int  # with the prefix counted once
    prefix: int  # how many of the prompt's tokens they share


@dataclass(frozen=True)
class DataParallelShard:
    """One data-parallel rank's samples and their packing. The rank builds the arrays, to spare the driver that work."""

    samples: dict[int, Sample]
    bins: list[list[_PrefixGroup]]  # one for each micro-batch
    multiple: int
    columns: tuple[str, ...]

    def micro_batches(self) -> list[MicroBatch]:
        return [self._assemble(groups) for groups in self.bins]

    def _assemble(self, groups: list[_PrefixGroup]) -> MicroBatch:
        tokens, positions, scored, routed_experts = [], [], [], []
        segments: list[Segment] = []

        def add(segment_tokens: np.ndarray, parent: Segment | None = None) -> Segment:
            start = segments[-1].stop if segments else 0
            tokens.append(segment_tokens)
            positions.append(np.arange(len(segment_tokens)) + (parent.stop - parent.start if parent else 0))
            segments.append(Segment(start, start + len(segment_tokens), parent))
            return segments[-1]

        for group in groups:
            prompt = self.samples[group.samples[0]].prompt
            prefix = add(prompt[: group.prefix])
            for number, sample in enumerate(self.samples[index] for index in group.samples):
                # A sequence's last token is only a label, and never an input.
                segment = add(np.concatenate([prompt[group.prefix :], sample.response])[:-1], prefix)
                scored.append(segment.stop - len(sample.response) + np.flatnonzero(sample.loss_mask))
                if sample.routed_experts is not None:  # the first sample gives the prefix's too
                    routed_experts.append(sample.routed_experts[group.prefix if number else 0 :])
        used = segments[-1].stop if segments else 0
        add(np.zeros(-used % self.multiple if used else self.multiple, np.int32))

        indices = [index for group in groups for index in group.samples]
        members, counts = [self.samples[index] for index in indices], list(map(len, scored))
        columns = {name: map(np.broadcast_to, [s.columns[name] for s in members], counts) for name in self.columns}
        return MicroBatch(
            tokens=_joined(tokens, np.int32),
            positions=_joined(positions, np.int32),
            segments=tuple(segments),
            scored=_joined(scored, np.int64),
            labels=_joined([(s.response if s.labels is None else s.labels)[s.loss_mask] for s in members], np.int32),
            sample_index=np.repeat(np.arange(len(members)), counts).astype(np.int64),
            samples=tuple(indices),
            columns={name: _joined(list(values), np.float32) for name, values in columns.items()},
            routed_experts=np.concatenate(routed_experts) if routed_experts else None,
            teacher_logprobs=tuple(sample.teacher_logprobs for sample in members if sample.teacher_logprobs),
        )


def pack_sequences(samples: Sequence[Sample], packing: Packing, ranks: int) -> list[DataParallelShard]:
    by_rank: list[list[_PrefixGroup]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for group in sorted(_prefix_groups(samples, packing, ranks), key=lambda group: -group.tokens):
        load, rank = loads[0]
        by_rank[rank].append(group)
        heapq.heapreplace(loads, (load + group.tokens, rank))
    packed = [_first_fit(groups, packing) for groups in by_rank]
    count = max(1, *map(len, packed))
    members = [{index: samples[index] for group in groups for index in group.samples} for groups in by_rank]
    return [
        DataParallelShard(rank_samples, bins + [[]] * (count - len(bins)), packing.multiple, tuple(samples[0].columns))
        for rank_samples, bins in zip(members, packed, strict=True)
    ]


def _prefix_groups(samples: Sequence[Sample], packing: Packing, ranks: int) -> Iterator[_PrefixGroup]:
    by_prompt: dict[object, list[int]] = {}
    for index, sample in enumerate(samples):
        key = _prefix_key(sample) if packing.max_tokens else index
        by_prompt.setdefault(key if sample.pair is None else sample.pair, []).append(index)
    prefixes = [_shared_tokens([samples[index] for index in indices]) for indices in by_prompt.values()]
    shared = sum(prefix * len(indices) for prefix, indices in zip(prefixes, by_prompt.values(), strict=True))
    lengths = [len(sample.prompt) - 1 + len(sample.response) for sample in samples]
    per_rank = math.ceil((sum(lengths) - shared) / ranks)  # a larger group is split rather than leave ranks idle
    for prefix, indices in zip(prefixes, by_prompt.values(), strict=True):
        limit = min(packing.max_tokens or 0, prefix + per_rank) if samples[indices[0]].pair is None else math.inf
        group = _PrefixGroup([], prefix, prefix)
        for index in indices:
            if group.samples and group.tokens + lengths[index] - prefix > limit:
                yield group
                group = _PrefixGroup([], prefix, prefix)
            group.samples.append(index)
            group.tokens += lengths[index] - prefix
        yield group


def _prefix_key(sample: Sample) -> bytes:
    """An engine may route one prompt to different experts twice. Each routing is replayed, so they share nothing."""
    cached = max(0, len(sample.prompt) - _UNCACHED_TOKENS)
    routed = b"" if sample.routed_experts is None else sample.routed_experts[:cached].tobytes()
    return sample.prompt.tobytes() + routed


def _shared_tokens(samples: list[Sample]) -> int:
    """The prompt is shared up to its first token whose routed experts differ, and never its last, whose label does."""
    length = len(samples[0].prompt) - 1
    start = max(0, length - _UNCACHED_TOKENS)
    if not (ends := [s.routed_experts[start:length] for s in samples if s.routed_experts is not None]):
        return length
    return start + int(np.append((np.stack(ends) != ends[0]).any((0, 2, 3)), True).argmax())


def _first_fit(groups: list[_PrefixGroup], packing: Packing) -> list[list[_PrefixGroup]]:
    if packing.max_samples:
        return [groups[start : start + packing.max_samples] for start in range(0, len(groups), packing.max_samples)]
    bins: list[list[_PrefixGroup]] = []
    room: dict[int, int] = {}  # by bin; groups come largest first, so a bin that cannot take the last one is dropped
    for group in groups:
        index = next((index for index, free in room.items() if free >= group.tokens), len(bins))
        if index == len(bins):  # a sequence beyond the limit goes alone
            bins.append([])
        bins[index].append(group)
        room[index] = room.get(index, packing.max_tokens or 0) - group.tokens
        if room[index] < groups[-1].tokens:
            del room[index]
    return bins


def _joined(arrays: list[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *arrays]).astype(dtype, copy=False)
