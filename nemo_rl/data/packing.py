"""Samples become micro-batches: the same number on every rank, balanced by tokens."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl.records.micro_batch import MicroBatch, Segment
from nemo_rl.records.trajectory import RoutedExperts, Sample

# The end of a prompt fills no block of vLLM's cache, so it is computed for each response, and may be routed otherwise.
_UNCACHED_TOKENS = 128


@dataclass(frozen=True)
class Packing:
    """Either so many tokens in a micro-batch, with prompts shared, or so many samples."""

    max_tokens: int | None
    max_samples: int | None
    multiple: int = 1  # the rows of a micro-batch must divide by this


@dataclass
class _Piece:
    """Samples with one prompt, which is computed once for them."""

    samples: list[int]
    rows: int
    prefix: int  # the prompt's tokens that they share


@dataclass(frozen=True)
class DataParallelShard:
    """A data rank's samples, and how they go together. The rank assembles them: too much work for one driver."""

    samples: dict[int, Sample]
    bins: list[list[_Piece]]
    multiple: int
    columns: tuple[str, ...]

    def micro_batches(self) -> list[MicroBatch]:
        return [_assemble(pieces, self.samples, self.multiple, self.columns) for pieces in self.bins]


def pack(samples: Sequence[Sample], packing: Packing, ranks: int) -> list[list[MicroBatch]]:
    return [share.micro_batches() for share in divide(samples, packing, ranks)]


def divide(samples: Sequence[Sample], packing: Packing, ranks: int) -> list[DataParallelShard]:
    shares: list[list[_Piece]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for piece in sorted(_pieces(samples, packing, ranks), key=lambda piece: -piece.rows):
        load, rank = loads[0]
        shares[rank].append(piece)
        heapq.heapreplace(loads, (load + piece.rows, rank))
    bins = [_first_fit(share, packing) for share in shares]
    count = max(1, *map(len, bins))
    members = [{index: samples[index] for piece in share for index in piece.samples} for share in shares]
    return [
        DataParallelShard(own, pieces + [[]] * (count - len(pieces)), packing.multiple, tuple(samples[0].columns))
        for own, pieces in zip(members, bins, strict=True)
    ]


def _pieces(samples: Sequence[Sample], packing: Packing, ranks: int) -> Iterator[_Piece]:
    by_prompt: dict[object, list[int]] = {}
    for index, sample in enumerate(samples):
        by_prompt.setdefault(_prefix_of(sample) if packing.max_tokens else index, []).append(index)
    prefixes = [_shared_tokens([samples[index] for index in indices]) for indices in by_prompt.values()]
    shared = sum(prefix * len(indices) for prefix, indices in zip(prefixes, by_prompt.values(), strict=True))
    # A large group is split rather than leave ranks idle.
    fair_share = math.ceil((sum(len(own.prompt) - 1 + len(own.response) for own in samples) - shared) / ranks)
    for prefix, indices in zip(prefixes, by_prompt.values(), strict=True):
        limit = min(packing.max_tokens or 0, prefix + fair_share)
        piece = _Piece([], prefix, prefix)
        for index in indices:
            length = len(samples[index].prompt) - 1 - prefix + len(samples[index].response)
            if piece.samples and piece.rows + length > limit:
                yield piece
                piece = _Piece([], prefix, prefix)
            piece.samples.append(index)
            piece.rows += length
        yield piece


def _prefix_of(sample: Sample) -> bytes:
    """An engine may route one prompt in two ways, and each is replayed as it was."""
    routed_experts = (
        b""
        if sample.routed_experts is None
        else sample.routed_experts[: max(0, len(sample.prompt) - _UNCACHED_TOKENS)].tobytes()
    )
    return sample.prompt.tobytes() + routed_experts


def _shared_tokens(samples: list[Sample]) -> int:
    """Up to the first that was routed in two ways. Never the last, whose target differs between responses."""
    length = len(samples[0].prompt) - 1
    start = max(0, length - _UNCACHED_TOKENS)
    if not (ends := [own.routed_experts[start:length] for own in samples if own.routed_experts is not None]):
        return length
    return start + int(np.append((np.stack(ends) != ends[0]).any((0, 2, 3)), True).argmax())


def _first_fit(pieces: list[_Piece], packing: Packing) -> list[list[_Piece]]:
    if packing.max_samples:
        return [pieces[start : start + packing.max_samples] for start in range(0, len(pieces), packing.max_samples)]
    bins: list[list[_Piece]] = []
    # Pieces come largest first, so a bin that takes none of the smallest is never looked at again.
    limit, open_bins, room = packing.max_tokens or 0, list[int](), list[int]()
    for piece in pieces:
        index = next((index for index in open_bins if room[index] >= piece.rows), len(bins))
        if index == len(bins):  # a sequence beyond the limit goes alone
            bins.append([])
            room.append(limit)
            open_bins.append(index)
        bins[index].append(piece)
        room[index] -= piece.rows
        if room[index] < pieces[-1].rows:
            open_bins.remove(index)
    return bins


def _assemble(pieces: list[_Piece], samples: dict[int, Sample], multiple: int, columns: Sequence[str]) -> MicroBatch:
    tokens, positions, rows = [], [], []
    segments: list[Segment] = []

    def add(segment_tokens: np.ndarray, parent: Segment | None = None) -> Segment:
        start = segments[-1].stop if segments else 0
        tokens.append(segment_tokens)
        positions.append(np.arange(len(segment_tokens)) + (parent.stop - parent.start if parent else 0))
        segments.append(Segment(start, start + len(segment_tokens), parent))
        return segments[-1]

    for piece in pieces:
        prompt = samples[piece.samples[0]].prompt
        prefix = add(prompt[: piece.prefix])
        for sample in (samples[index] for index in piece.samples):
            own = add(np.concatenate([prompt[piece.prefix :], sample.response])[:-1], prefix)
            rows.append(own.stop - len(sample.response) + np.flatnonzero(sample.loss_mask))
    used = segments[-1].stop if segments else 0
    add(np.zeros(-used % multiple if used else multiple, np.int32))

    indices = [index for piece in pieces for index in piece.samples]
    members = [samples[index] for index in indices]
    return MicroBatch(
        tokens=_joined(tokens, np.int32),
        positions=_joined(positions, np.int32),
        segments=tuple(segments),
        scored=_joined(rows, np.int64),
        labels=_joined([(s.response if s.labels is None else s.labels)[s.loss_mask] for s in members], np.int32),
        sample_index=np.repeat(np.arange(len(members)), [len(own) for own in rows]).astype(np.int64),
        samples=tuple(indices),
        columns={
            name: _joined(
                [np.broadcast_to(s.columns[name], len(r)) for s, r in zip(members, rows, strict=True)], np.float32
            )
            for name in columns
        },
        routed_experts=_routed_experts(pieces, samples),
        teacher_logprobs=tuple(sample.teacher_logprobs for sample in members if sample.teacher_logprobs),
    )


def _routed_experts(pieces: list[_Piece], samples: dict[int, Sample]) -> RoutedExperts | None:
    """In the order of the rows."""
    parts = []
    for piece in pieces:
        for index in piece.samples:
            if (routed_experts := samples[index].routed_experts) is not None:
                parts.append(routed_experts if index == piece.samples[0] else routed_experts[piece.prefix :])
    return np.concatenate(parts) if parts else None


def _joined(arrays: list[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *arrays]).astype(dtype, copy=False)
