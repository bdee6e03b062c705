"""The one input of the trainer's layers. Packing, and computing a group's prompt once, are both just segments."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl.records.trajectory import Floats, Lesson, Routes, Tokens


@dataclass(frozen=True)
class Segment:
    """Rows `start` to `stop`. Each sees the rows before it in the segment, and all of the parent."""

    start: int
    stop: int
    parent: "Segment | None" = None


@dataclass(frozen=True, eq=False)
class MicroBatch:
    tokens: Tokens  # [rows]
    positions: NDArray[np.int32]  # [rows]
    segments: tuple[Segment, ...]  # they tile the rows; a parent comes before its children
    rows: NDArray[np.int64]  # [pairs]: the head scores `targets[i]` at row `rows[i]`
    targets: Tokens  # [pairs]
    owners: NDArray[np.int64]  # [pairs]: an index into `samples`, ascending
    samples: tuple[int, ...]  # which samples of the whole batch these are
    columns: dict[str, Floats]  # each [pairs]
    routes: Routes | None = None  # to replay; the rows of padding, which come last, have none
    lessons: tuple[Lesson, ...] = ()  # by sample: they are large, and only the last stage joins them

    def visible_spans(self) -> NDArray[np.int32]:
        """[rows, 4]: the start and stop of the keys that a row sees in its parent, then in its own segment."""
        spans = np.zeros((len(self.tokens), 4), np.int32)
        for segment in self.segments:
            parent = segment.parent or Segment(0, 0)
            spans[segment.start : segment.stop, :3] = parent.start, parent.stop, segment.start
        spans[:, 3] = np.arange(1, len(self.tokens) + 1)
        return spans

    def previous_rows(self) -> NDArray[np.int64]:
        """[rows]: the row of the token before each, or -1."""
        previous = np.arange(len(self.tokens)) - 1
        for segment in self.segments:
            parent = segment.parent
            if segment.stop > segment.start:
                previous[segment.start] = parent.stop - 1 if parent and parent.stop > parent.start else -1
        return previous

    def split(self, values: Floats) -> dict[int, Floats]:
        """Values of the pairs, by sample."""
        counts = np.bincount(self.owners, minlength=len(self.samples))
        return dict(zip(self.samples, np.split(values, counts.cumsum())[:-1], strict=True))
