"""An episode's tokens as a tree. Every context that the engine was given is a path in it, and is stored once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nemo_rl.records.sampling import Completion
from nemo_rl.records.trajectory import Branch, RoutedExperts, Tokens, Trajectory


@dataclass(eq=False)
class Segment:
    tokens: Tokens
    after: "Place | None" = None
    reason: str = ""  # why it is a branch, if it turns out to be one
    sampled: Completion | None = None
    routed_experts: RoutedExperts | None = None  # of its first tokens: those that have been an input
    children: list["Segment"] = field(default_factory=list)
    position: int = field(init=False)  # of its first token

    def __post_init__(self) -> None:
        self.position = self.after.length if self.after else 0

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class Place(NamedTuple):
    """The path that ends with a segment's first `taken` tokens."""

    segment: Segment
    taken: int

    @property
    def length(self) -> int:
        return self.segment.position + self.taken

    def upwards(self) -> Iterator["Place"]:
        place: Place | None = self
        while place:
            yield place
            place = place.segment.after

    def path(self) -> Tokens:
        return np.concatenate([segment.tokens[:taken] for segment, taken in self.upwards()][::-1])


class TokenTree:
    def __init__(self) -> None:
        self.root = Place(Segment(np.zeros(0, np.int32)), 0)
        self.size = 0

    def longest_prefix(self, context: Tokens, start: Place) -> Place:
        """The longest path through `start` with which the context begins."""
        best, pending = start, [start]
        while pending:
            segment, taken = pending.pop()
            end = taken + common_length(segment.tokens[taken:], context[segment.position + taken :])
            best = max(best, Place(segment, end), key=lambda place: place.length)
            pending += [Place(child, 0) for child in segment.children if child.position <= segment.position + end]
        return best

    def add_context(self, context: Tokens, shared: Place, reason: str) -> Place:
        if shared.length == len(context):
            return shared
        tokens = context[shared.length :].copy() if shared.length else context  # a group's prompt stays one array
        return Place(self._add(Segment(tokens, shared, reason)), len(tokens))

    def add_response(self, context: Place, response: Completion, reason: str) -> Segment:
        """A response shares no tokens with another, since each has its own term in the loss."""
        kept = Completion(response.tokens, response.logprobs, response.finish_reason, response.versions)
        added = self._add(Segment(response.tokens, context, reason, kept))
        if (experts := response.routed_experts) is not None:
            for segment, taken in Place(added, len(response.tokens) - 1).upwards():
                known = experts[:0] if segment.routed_experts is None else segment.routed_experts
                if len(known) < taken or segment.routed_experts is None:  # a token keeps its first experts
                    new = experts[segment.position + len(known) : segment.position + taken]
                    segment.routed_experts = np.concatenate([known, new])
        return added

    def trajectory(self, trained: Sequence[Segment], group: int) -> Trajectory:
        """The responses in `trained`, and what leads to them, depth first."""
        needed: dict[Segment, int] = {}
        for response in trained:
            for segment, taken in Place(response, len(response.tokens)).upwards():
                if needed.get(segment, -1) >= taken:
                    break
                needed[segment] = taken
        starts, branches = self._lay_out(needed)
        parts = {segment: segment.tokens[: needed[segment]] for segment in starts}
        tokens = np.concatenate(list(parts.values()))
        loss_mask = np.zeros(len(tokens), bool)
        for segment in trained:
            loss_mask[starts[segment] : starts[segment] + len(segment.tokens)] = True
        first, cut = list(starts)[1].tokens, min([int(loss_mask.argmax()), *(branch.start for branch in branches)])
        responses = [segment.sampled for segment in sorted(trained, key=starts.__getitem__) if segment.sampled]
        return Trajectory(
            prompt=first if np.array_equal(first, tokens[:cut]) else tokens[:cut],
            response=tokens[cut:],
            loss_mask=loss_mask[cut:],
            logprobs=np.concatenate([response.logprobs for response in responses]),
            versions=np.concatenate([response.versions for response in responses]),
            finish_reason=responses[-1].finish_reason,
            group=group,
            routed_experts=_routed_experts(parts),
            branches=tuple(branches),
        )

    def _add(self, segment: Segment) -> Segment:
        assert segment.after
        segment.after.segment.children.append(segment)
        self.size += len(segment.tokens)
        return segment

    def _lay_out(self, needed: dict[Segment, int]) -> tuple[dict[Segment, int], list[Branch]]:
        starts: dict[Segment, int] = {}
        branches, size, pending = [], 0, [(self.root.segment, -1)]
        while pending:
            segment, parent = pending.pop()
            starts[segment] = size
            if parent != size - 1:
                branches.append(Branch(size, parent, segment.reason or "a parallel call"))
            children = sorted((child for child in segment.children if child in needed), key=lambda c: -c.position)
            pending += [(child, size + child.position - segment.position - 1) for child in reversed(children)]
            size += needed[segment]
        return starts, branches


def common_length(first: Tokens, second: Tokens) -> int:
    size = min(len(first), len(second))
    differing = np.flatnonzero(first[:size] != second[:size])
    return int(differing[0]) if len(differing) else size


def _routed_experts(parts: dict[Segment, Tokens]) -> RoutedExperts | None:
    """A path's last token has none, and gets those of the token before it, which are at least distinct."""
    rows: list[RoutedExperts] = []
    for segment, tokens in parts.items():
        if segment.routed_experts is None:
            return None
        if len(known := segment.routed_experts[: len(tokens)]):
            rows.append(known)
        if len(known) < len(tokens):
            rows.append(rows[-1][-1:])
    return np.concatenate(rows)[:-1]
