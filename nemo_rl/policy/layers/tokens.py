"""A micro-batch on this rank's device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl.kernels import tuning
from nemo_rl.kernels.key_mask import KeyMask, Mask, SpanMask
from nemo_rl.models.architecture import Rope
from nemo_rl.policy.layers.collectives import Pending
from nemo_rl.policy.layers.mesh import Axis, Mesh
from nemo_rl.policy.layers.rope import Rotation
from nemo_rl.records.micro_batch import MicroBatch, Segment


@dataclass(frozen=True)
class SegmentGroup:
    """Segments that do not depend on each other, so one call of a recurrent kernel takes them all."""

    tokens: Tensor  # their indices in the micro-batch
    lengths: list[int]
    parents: Tensor  # each segment's parent in the previous group, counted from 1; 0 for none


class IndexerLoss(NamedTuple):
    coefficient: float
    labels: int  # of the whole update

    @classmethod
    def of(cls, coefficient: float, batches: Sequence[MicroBatch], device: torch.device) -> "IndexerLoss":
        """Every rank calls this with its micro-batches of one update."""
        labels = torch.tensor(sum(len(batch.labels) for batch in batches), device=device)
        return cls(coefficient, max(1, int(Axis.of(parallel_state.get_data_parallel_group()).sum(labels))))


class TokenBatch:
    """The tokens of this context-parallel rank, with their masks and positions.

    A rank takes an early chunk and a late one (zigzag order), so that all ranks see equally many keys. Between layers
    its tokens are divided again among the tensor ranks (sequence parallelism), and that part is called the shard.
    """

    def __init__(
        self,
        micro_batch: MicroBatch,
        rope: Rope,
        mesh: Mesh,
        device: torch.device,
        indexer_loss: IndexerLoss | None = None,
    ) -> None:
        self.micro_batch, self.mesh, self._rope, self.device = micro_batch, mesh, rope, device
        self.indexer_loss = indexer_loss
        ranks, tokens = mesh.context.size, np.arange(len(micro_batch.tokens))
        self.chunks = np.array([(rank, 2 * ranks - 1 - rank) for rank in range(ranks)]).flatten()  # by rank
        self._by_rank = (tokens.reshape(2 * ranks, -1)[self.chunks] if ranks > 1 else tokens).reshape(ranks, -1)
        self._local = self._by_rank[mesh.context.rank]
        self._gathered_at = self._by_rank.flatten().argsort()
        self._spans = micro_batch.visible_spans()
        seen = (self._spans[:, 1::2] - self._spans[:, ::2]).sum(1)
        self.longest, self.mean_seen = int(seen.max()), float(seen.mean())  # numbers of keys that a token sees
        self.selections: dict[int, KeyMask | Tensor] = {}  # sparse attention's keys, by the layer that chose them
        self.replay_counts: dict[int, Tensor] = {}  # by MoE layer, the two counts that `REPLAY_COUNTS` names
        # Under expert parallelism, by MoE layer. A recomputed layer finds those of its first pass.
        self.choices: dict[int, Tensor] = {}
        self.traffic: dict[int, list[Any]] = {}
        self.replayed_counts: np.ndarray | None = None
        self.statistics: dict[str, Tensor] = {}  # this rank's parts of sums over all ranks
        self.last_offloaded: Any = None  # the block whose activations went to the host last
        self._rotations: dict[Rope, Rotation] = {}
        self._masks: dict[int, KeyMask] = {}  # by window
        self._masks_between: dict[tuple[object, ...], Mask] = {}

    def tensor(self, values: np.ndarray) -> Tensor:
        """Copies an array to the device, through pinned memory so that the host does not wait."""
        host = torch.tensor(values)
        return host.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else host

    def columns(self) -> dict[str, Tensor]:
        return {name: self.tensor(values) for name, values in self.micro_batch.columns.items()}

    def local(self, values: np.ndarray) -> Tensor:
        """This context rank's entries of an array that has one for each token."""
        return self.tensor(values[self._local])

    def shard(self, values: np.ndarray) -> Tensor:
        """This tensor rank's shard of `local(values)`."""
        return self.mesh.tensor.shard(self.local(values))

    def count(self, statistics: dict[str, Tensor]) -> None:
        self.statistics |= {name: value + self.statistics.get(name, 0) for name, value in statistics.items()}

    @cached_property
    def shard_tokens(self) -> np.ndarray:
        """The indices in the micro-batch of the shard's tokens."""
        return self._local.reshape(self.mesh.tensor.size, -1)[self.mesh.tensor.rank]

    def locate(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns which entries of `tokens`, a list of token indices, are on this context rank, and where they are."""
        rank, position = np.divmod(self._gathered_at[tokens], len(self._local))
        local = np.flatnonzero(rank == self.mesh.context.rank)
        return local, position[local]

    def all_keys(self, keys: Tensor) -> Tensor:
        """Gathers the keys of every context rank, in the micro-batch's order."""
        return self.start_all_keys(keys).wait()

    def start_all_keys(self, keys: Tensor) -> Pending:
        return self.mesh.context.start_all_gather(keys, "key gather").then(self.in_token_order)

    def in_token_order(self, x: Tensor) -> Tensor:
        """Reorders rows that list each context rank's tokens in turn."""
        return x if self.mesh.context.size == 1 else joined_chunks(x, len(self.chunks), self.chunks.argsort())

    def in_rank_order(self, x: Tensor) -> Tensor:
        return x if self.mesh.context.size == 1 else joined_chunks(x, len(self.chunks), self.chunks)

    @cached_property
    def spans(self) -> Tensor:
        return self.local(self._spans)

    def mask(self, window: int = 0) -> KeyMask:
        """The causal attention mask, within a sliding window of `window` keys unless that is 0."""
        if window not in self._masks:
            self._masks[window] = KeyMask.from_spans(self.tensor(self._within(window, self._local)), len(self._spans))
        return self._masks[window]

    def mask_between(self, queries: Sequence[int], keys: Sequence[int], window: int) -> Mask:
        """`mask`, for the tokens of some context ranks on the keys of some. Each are in the micro-batch's order."""
        if (name := (tuple(queries), tuple(keys), window)) not in self._masks_between:
            rows, columns = (np.sort(self._by_rank[list(ranks)], None) for ranks in (queries, keys))
            spans = self.tensor(columns.searchsorted(self._within(window, rows)).astype(np.int32))
            make = SpanMask if len(rows) * len(self._spans) > tuning.MASK_BITS else KeyMask.from_spans
            self._masks_between[name] = make(spans, len(columns))
        return self._masks_between[name]

    def _within(self, window: int, tokens: np.ndarray) -> np.ndarray:
        spans = self._spans[tokens]
        if not window:
            return spans
        starts, stops = spans[:, ::2], spans[:, 1::2]
        from_start = (stops - starts)[:, ::-1].cumsum(1)[:, ::-1]  # the keys in each range and the later ones
        spans[:, ::2] = np.clip(starts + from_start - window, starts, stops)
        return spans

    def earlier(self, count: int) -> list[Tensor]:
        """The indices of the tokens 1 to `count` steps before each token, or the number of tokens if there is none."""
        previous, found = np.append(self.micro_batch.previous_tokens(), -1), [np.arange(len(self._spans))]
        for _ in range(count):
            found.append(previous[found[-1]])
        return [self.tensor(indices % len(previous)) for indices in found[1:]]

    @cached_property
    def segment_groups(self) -> list[SegmentGroup]:
        """The segments by depth: those that start a sequence, then their children, and so on."""
        levels: dict[int, list[Segment]] = {}
        depths: dict[Segment | None, int] = {None: 0}
        numbers: dict[Segment | None, int] = {None: 0}
        for segment in (s for s in self.micro_batch.segments if s.stop > s.start):
            depths[segment] = depths[segment.parent] + 1
            levels.setdefault(depths[segment], []).append(segment)
            numbers[segment] = len(levels[depths[segment]])
        return [
            SegmentGroup(
                tokens=self.tensor(np.concatenate([np.arange(s.start, s.stop) for s in group])),
                lengths=[s.stop - s.start for s in group],
                parents=self.tensor(np.array([numbers[s.parent] for s in group])),
            )
            for group in levels.values()
        ]

    def rotation(self, rope: Rope) -> Rotation:
        if rope not in self._rotations:
            self._rotations[rope] = Rotation.at(self.local(self.micro_batch.positions), rope)
        return self._rotations[rope]

    @property
    def rotate(self) -> Rotation:
        return self.rotation(self._rope)

    @cached_property
    def rotate_shard(self) -> Rotation:
        shard = self.mesh.tensor.shard
        return Rotation(shard(self.rotate.cos), shard(self.rotate.sin), self.rotate.interleaved)


def joined_chunks(x: Tensor, count: int, order: Iterable[int]) -> Tensor:
    """Cuts the rows into equal chunks, and joins some. Unlike indexing, this needs no sum in the backward pass."""
    chunks = x.chunk(count)
    return torch.cat([chunks[index] for index in order])
