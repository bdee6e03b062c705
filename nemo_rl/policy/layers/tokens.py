"""A micro-batch on this rank's device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nemo_rl.kernels.key_mask import KeyMask
from nemo_rl.models.architecture import Rope
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.rope import Rotation
from nemo_rl.records.micro_batch import MicroBatch, Segment


@dataclass(frozen=True)
class Wave:
    """Segments whose recurrences can run side by side."""

    rows: Tensor
    lengths: list[int]
    parents: Tensor  # each one's number in the wave before, counted from 1; 0 for none


class TokenBatch:
    """The rows of this context rank: an early run and a late one, so that ranks see equally many keys.

    Between layers they are divided again among the tensor ranks; that part is called the shard.
    """

    def __init__(self, batch: MicroBatch, rope: Rope, mesh: Mesh, device: torch.device) -> None:
        self.batch, self._rope, self._mesh, self._device = batch, rope, mesh, device
        by_rank = np.arange(len(batch.tokens))[None]
        if (ranks := mesh.context.size) > 1:
            runs = by_rank.reshape(2 * ranks, -1)
            by_rank = np.concatenate([runs[:ranks], runs[::-1][:ranks]], 1)
        self._own, self._gathered_at = by_rank[mesh.context.rank], by_rank.flatten().argsort()
        self._spans = batch.visible_spans()
        seen = (self._spans[:, 1::2] - self._spans[:, ::2]).sum(1)
        self.longest, self.mean_seen = int(seen.max()), float(seen.mean())  # of the keys that a row sees
        self.selections: dict[int, KeyMask | Tensor] = {}  # sparse attention's, by the layer that chose them
        self._windows: dict[int, KeyMask] = {}

    def tensor(self, values: np.ndarray) -> Tensor:
        """A copy from pinned memory does not wait for the device."""
        host = torch.tensor(values)
        return host.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else host

    def own(self, values: np.ndarray) -> Tensor:
        """This rank's entries of an array with one for each row."""
        return self.tensor(values[self._own])

    def shard(self, values: np.ndarray) -> Tensor:
        """The same for this tensor rank."""
        return self._mesh.tensor.own(self.own(values))

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `rows` are this rank's, and where they are here."""
        rank, place = np.divmod(self._gathered_at[rows], len(self._own))
        ours = np.flatnonzero(rank == self._mesh.context.rank)
        return ours, place[ours]

    def all_keys(self, own: Tensor) -> Tensor:
        """The rows of every context rank, in the micro-batch's order."""
        return own if self._mesh.context.size == 1 else self._mesh.context.gather(own)[self._key_order]

    @cached_property
    def _key_order(self) -> Tensor:
        return self.tensor(self._gathered_at)

    @cached_property
    def spans(self) -> Tensor:
        return self.own(self._spans)

    @cached_property
    def visible(self) -> KeyMask:
        return KeyMask.from_spans(self.spans, len(self.batch.tokens))

    def visible_within(self, window: int) -> KeyMask:
        """A row's last `window` keys, or with 0, all."""
        if window and window not in self._windows:
            spans = self._spans.copy()
            spans[:, 2] = np.maximum(spans[:, 2], spans[:, 3] - window)
            spans[:, 0] = np.maximum(spans[:, 0], spans[:, 1] - (window - (spans[:, 3] - spans[:, 2])))
            self._windows[window] = KeyMask.from_spans(self.own(spans), len(spans))
        return self._windows[window] if window else self.visible

    def earlier(self, count: int) -> list[Tensor]:
        """The rows of the tokens 1 to `count` before each. Where there is none, the number of rows."""
        previous, found = np.append(self.batch.previous_tokens(), -1), [np.arange(len(self._spans))]
        for _ in range(count):
            found.append(previous[found[-1]])
        return [self.tensor(own % len(previous)) for own in found[1:]]

    @cached_property
    def waves(self) -> list[Wave]:
        """First the segments that have nothing before them, and then the others."""
        filled = [segment for segment in self.batch.segments if segment.stop > segment.start]
        first = [own for own in filled if not own.parent or own.parent.stop == own.parent.start]
        numbers: dict[Segment | None, int] = {segment: number for number, segment in enumerate(first, start=1)}
        return [
            Wave(
                self.tensor(np.concatenate([np.arange(own.start, own.stop) for own in wave])),
                [own.stop - own.start for own in wave],
                self.tensor(np.array([numbers.get(own.parent, 0) for own in wave])),
            )
            for wave in filter(None, (first, [own for own in filled if own not in numbers]))
        ]

    @cached_property
    def rotate(self) -> Rotation:
        return Rotation.at(self.own(self.batch.positions), self._rope)

    @cached_property
    def rotate_shard(self) -> Rotation:
        own = self._mesh.tensor.own
        return Rotation(own(self.rotate.cos), own(self.rotate.sin), self.rotate.interleaved)
