"""Building a micro-batch's arrays. Each rank does this for its own, to spare the driver the work.

A micro-batch is [prompt A][response A1][response A2][prompt B][response B1]..., and each bracket is a `Segment`.
A response attends only to itself and to its prompt, and its positions continue from the prompt's. A tree's segments
go on in the same way, in depth-first order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nemo_rl.data.prefix_tree import PrefixTree, TokenPath
from nemo_rl.records.branches import TokenRun, depth_first, paths_to
from nemo_rl.records.micro_batch import MicroBatch, Segment, WholeSamples
from nemo_rl.records.replay import Replay
from nemo_rl.records.trajectory import Sample

Nodes = NDArray[np.int64]


@dataclass(slots=True)
class PrefixGroup:
    """Samples that share a prompt and stay together in one micro-batch, or one part of a split tree."""

    samples: list[int]
    tokens: int  # at most, with the prefix counted once
    prefix: int  # how many of the prompt's tokens they share
    labels: NDArray[np.bool_] | None = None  # [response]: those that a part trains
    is_full: bool = False  # the prompt's other samples are in another group, to fit or to keep the ranks even

    def prefix_path(self, first: Sample) -> TokenPath:
        return TokenPath(first.prompt[: self.prefix + 1], first.replay.at(slice(self.prefix)))


def assemble(
    groups: Sequence[PrefixGroup], samples: dict[int, Sample], columns: Sequence[str], multiple: int, matches: bool
) -> MicroBatch:
    tree = PrefixTree(matches)
    by_sample: dict[int, Nodes] = {}  # the node that scores each label, or -1 if another micro-batch has it
    for group in groups:
        prefix = tree.add(group.prefix_path(samples[group.samples[0]]), -1)
        for index in group.samples:
            nodes = _add_sample(tree, samples[index], prefix, group.labels)
            by_sample[index] = np.maximum(by_sample[index], nodes) if index in by_sample else nodes
    runs = depth_first(tree.runs)
    order = _joined([np.arange(run.start, run.stop) for run in runs], np.int64)
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    padding = -len(order) % multiple if len(order) else multiple
    segments, positions = _segments([*runs, TokenRun(len(order), len(order) + padding, -1)])

    members, counts = [samples[index] for index in by_sample], list(map(len, by_sample.values()))
    nodes = _joined(list(by_sample.values()), np.int64)
    whole = WholeSamples(
        own=np.flatnonzero(nodes >= 0),
        sample_index=np.repeat(np.arange(len(members)), counts).astype(np.int64),
        columns={
            name: _joined(list(map(np.broadcast_to, [s.columns[name] for s in members], counts)), np.float32)
            for name in columns
        },
    )
    is_split = len(whole.own) < len(nodes)
    own = whole.own if is_split else slice(None)
    replay = Replay.joined([path.replay for path in tree.paths]).at(order if runs != tree.runs else slice(None))
    kept_sets = [
        sets.at(scored >= 0) if (sets := sample.replay.kept_sets) and is_split else sets
        for sample, scored in zip(members, by_sample.values(), strict=True)
    ]
    return MicroBatch(
        tokens=np.pad(_joined([path.tokens[:-1] for path in tree.paths], np.int32)[order], (0, padding)),
        positions=positions,
        segments=segments,
        scored=places[nodes[own]],
        labels=_joined([(s.response if s.labels is None else s.labels)[s.loss_mask] for s in members], np.int32)[own],
        sample_index=whole.sample_index[own],
        samples=tuple(by_sample),
        columns={name: values[own] for name, values in whole.columns.items()},
        replay=replay.with_kept_sets(kept_sets),
        teacher_logprobs=tuple(
            replace(teacher, parts=tuple(part[scored >= 0] for part in teacher.parts)) if is_split else teacher
            for sample, scored in zip(members, by_sample.values(), strict=True)
            if (teacher := sample.teacher_logprobs)
        ),
        whole=whole if is_split else None,
    )


def _add_sample(tree: PrefixTree, sample: Sample, prefix: Nodes, labels: NDArray[np.bool_] | None) -> Nodes:
    """Adds what follows `prefix`. Returns the node that scores each label, or -1 for one that is not in `labels`."""
    tokens = np.concatenate([sample.prompt, sample.response])
    labels = sample.loss_mask if labels is None else labels
    nodes = np.full(len(tokens), -1)  # the one that predicts each token
    nodes[1 : len(prefix) + 1] = prefix
    for start, stop, parent in paths_to(sample, labels) if sample.branches else [TokenRun(0, len(tokens), -1)]:
        if parent < 0:  # nothing predicts a path's first token, and the prompt's prefix is there already
            parent = start or len(prefix)
            start = parent + 1
        if start < stop:
            path = TokenPath(tokens, sample.replay).cut(start - 1, stop - 1)
            if parent != start - 1:
                inputs = np.r_[parent, start:stop]
                path = TokenPath(tokens[inputs], sample.replay.at(inputs[:-1]))
            nodes[start:stop] = tree.add(path, int(nodes[parent]))
    nodes = nodes[len(sample.prompt) :]
    assert (nodes[labels] >= 0).all(), "a path's first token cannot have a label"
    return np.where(labels, nodes, -1)[sample.loss_mask]


def _segments(runs: list[TokenRun]) -> tuple[tuple[Segment, ...], NDArray[np.int32]]:
    """Lays the runs end to end. The second result is each token's position."""
    segments: list[Segment] = []
    by_end: dict[int, Segment] = {}
    positions = np.zeros(sum(run.stop - run.start for run in runs), np.int32)
    for run in runs:
        start, parent = segments[-1].stop if segments else 0, by_end.get(run.parent)
        segments.append(segment := Segment(start, start + run.stop - run.start, parent))
        by_end[run.stop - 1] = segment
        depth = positions[parent.stop - 1] + 1 if parent else 0
        positions[start : segment.stop] = np.arange(depth, depth + segment.stop - start)
    return tuple(segments), positions


def _joined(arrays: list[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *arrays]).astype(dtype, copy=False)
