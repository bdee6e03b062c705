"""The input of the trainer's layers. Segments describe sequence packing, a group's shared prompt, and trees."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl.records.replay import NO_REPLAY, Replay
from nemo_rl.records.trajectory import Floats, TeacherLogprobs, Tokens


@dataclass(frozen=True, eq=False)
class Segment:
    """The tokens from `start` to `stop`. Each attends to the earlier tokens of the segment, and to its ancestors."""

    start: int
    stop: int
    parent: "Segment | None" = None


@dataclass(frozen=True, eq=False)
class WholeSamples:
    """All the labels of a micro-batch's samples, of which other micro-batches have some since a tree was split."""

    own: NDArray[np.int64]  # [labels]: where the micro-batch's are among them
    sample_index: NDArray[np.int64]  # [all labels]
    columns: dict[str, Floats]  # each [all labels]


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """Only tokens inside the loss mask have a label, so the head computes no logits for the rest."""

    tokens: Tokens  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    segments: tuple[Segment, ...]  # they tile the tokens, in depth-first order
    scored: NDArray[np.int64]  # [labels]: the head scores `labels[i]` at token `scored[i]`
    labels: Tokens  # [labels]
    sample_index: NDArray[np.int64]  # [labels]: an index into `samples`, ascending
    samples: tuple[int, ...]  # which samples of the whole batch these are
    columns: dict[str, Floats]  # each [labels]
    replay: Replay = NO_REPLAY  # by `tokens` and by `labels`; padding comes last, and has none
    teacher_logprobs: tuple[TeacherLogprobs, ...] = ()  # by sample: they are large, and only the last stage joins them
    whole: WholeSamples | None = None  # None if every sample is whole

    def visible_spans(self) -> NDArray[np.int32]:
        """[tokens, 2 * ranges]: the starts and stops of the ranges of keys that a token attends to, in order.

        The last range ends with the token itself. A token that needs fewer ranges than another has empty ones first.
        """
        bounds: dict[Segment | None, list[int]] = {None: []}
        for segment in self.segments:
            above = bounds[segment.parent]
            adjoins = above and above[-1] == segment.start
            bounds[segment] = [*above[:-1], segment.stop] if adjoins else [*above, segment.start, segment.stop]
        spans = np.zeros((len(self.tokens), max(4, *map(len, bounds.values()))), np.int32)
        for segment in self.segments:
            spans[segment.start : segment.stop, -len(bounds[segment]) :] = bounds[segment]
        spans[:, -1] = np.arange(1, len(self.tokens) + 1)
        return spans

    def previous_tokens(self) -> NDArray[np.int64]:
        """[tokens]: the index of the token before each in its sequence, or -1."""
        previous = np.arange(len(self.tokens)) - 1
        for segment in self.segments:
            parent = segment.parent
            if segment.stop > segment.start:
                previous[segment.start] = parent.stop - 1 if parent else -1
        return previous

    def split(self, values: Floats) -> dict[int, Floats]:
        """Splits values of [labels] by sample. A label of another micro-batch gets 0, so a tree's parts add up."""
        if self.whole:
            own, values = values, np.zeros((len(self.whole.sample_index), *values.shape[1:]), values.dtype)
            values[self.whole.own] = own
        counts = np.bincount((self.whole or self).sample_index, minlength=len(self.samples))
        return dict(zip(self.samples, np.split(values, counts.cumsum())[:-1], strict=True))
