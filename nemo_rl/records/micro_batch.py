"""The input of the trainer's layers. Sequence packing and sharing a group's prompt are both described by segments."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl.records.trajectory import Floats, RoutedExperts, TeacherLogprobs, Tokens


@dataclass(frozen=True)
class Segment:
    """The tokens from `start` to `stop`. Each attends to the earlier tokens of the segment, and to all of `parent`."""

    start: int
    stop: int
    parent: "Segment | None" = None


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """Only tokens inside the loss mask have a label, so the head computes no logits for the rest."""

    tokens: Tokens  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    segments: tuple[Segment, ...]  # they tile the tokens; a parent comes before its children
    scored: NDArray[np.int64]  # [labels]: the head scores `labels[i]` at token `scored[i]`
    labels: Tokens  # [labels]
    sample_index: NDArray[np.int64]  # [labels]: an index into `samples`, ascending
    samples: tuple[int, ...]  # which samples of the whole batch these are
    columns: dict[str, Floats]  # each [labels]
    routed_experts: RoutedExperts | None = None  # to replay; padding comes last, and has none
    teacher_logprobs: tuple[TeacherLogprobs, ...] = ()  # by sample: they are large, and only the last stage joins them

    def visible_spans(self) -> NDArray[np.int32]:
        """[tokens, 4]: the start and stop of the keys that a token attends to in its parent, then in its segment."""
        spans = np.zeros((len(self.tokens), 4), np.int32)
        for segment in self.segments:
            parent = segment.parent or Segment(0, 0)
            spans[segment.start : segment.stop, :3] = parent.start, parent.stop, segment.start
        spans[:, 3] = np.arange(1, len(self.tokens) + 1)
        return spans

    def previous_tokens(self) -> NDArray[np.int64]:
        """[tokens]: the index of the token before each in its sequence, or -1."""
        previous = np.arange(len(self.tokens)) - 1
        for segment in self.segments:
            parent = segment.parent
            if segment.stop > segment.start:
                previous[segment.start] = parent.stop - 1 if parent and parent.stop > parent.start else -1
        return previous

    def split(self, values: Floats) -> dict[int, Floats]:
        """Splits values of [labels] by sample."""
        counts = np.bincount(self.sample_index, minlength=len(self.samples))
        return dict(zip(self.samples, np.split(values, counts.cumsum())[:-1], strict=True))
