"""An episode's tokens as a tree. Every context that the engine was given is a path in it, and is stored once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nemo_rl.data.prefix_tree import common_length
from nemo_rl.records.replay import NO_REPLAY, Replay
from nemo_rl.records.sampling import Completion
from nemo_rl.records.trajectory import Branch, Tokens, Trajectory


@dataclass(eq=False)
class Node:
    tokens: Tokens
    after: "Prefix | None" = None
    reason: str = ""  # why it is a branch, if it turns out to be one
    sampled: Completion | None = None
    replay: Replay = NO_REPLAY  # of its first tokens: those that have been an input
    position: int = field(init=False)  # of its first token

    def __post_init__(self) -> None:
        self.position = self.after.length if self.after else 0

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class Prefix(NamedTuple):
    """The path that ends with a node's first `taken` tokens."""

    node: Node
    taken: int

    @property
    def length(self) -> int:
        return self.node.position + self.taken

    def upwards(self) -> Iterator["Prefix"]:
        prefix: Prefix | None = self
        while prefix:
            yield prefix
            prefix = prefix.node.after


class TokenTree:
    def __init__(self) -> None:
        self.root = Prefix(Node(np.zeros(0, np.int32)), 0)
        self.size = 0
        # Apart from the nodes, or cycles would keep their arrays until the driver's next, rare, garbage collection.
        self._children = defaultdict[Node, list[Node]](list)
        self._last_prefix, self._last_context = self.root, self.root.node.tokens

    def path(self, end: Prefix) -> Tokens:
        parts = []
        for prefix in end.upwards():
            if prefix == self._last_prefix:
                parts.append(self._last_context)
                break
            parts.append(prefix.node.tokens[: prefix.taken])
        return np.concatenate(parts[::-1])

    def longest_prefix(self, context: Tokens, start: Prefix) -> Prefix:
        """The longest path through `start` with which the context begins."""
        if not start.taken and start.node.after:  # an empty reply
            start = start.node.after
        best, pending = start, [start]
        while pending:
            node, taken = pending.pop()
            end = taken + common_length(node.tokens[taken:], context[node.position + taken :])
            best = max(best, Prefix(node, end), key=lambda prefix: prefix.length)
            pending += [Prefix(child, 0) for child in self._children[node] if child.position <= node.position + end]
        return best

    def add_context(self, context: Tokens, shared: Prefix, reason: str) -> Prefix:
        self._last_prefix, self._last_context = shared, context
        if shared.length < len(context):
            tokens = context[shared.length :].copy() if shared.length else context  # a group's prompt stays one array
            self._last_prefix = Prefix(self._add(Node(tokens, shared, reason)), len(tokens))
        return self._last_prefix

    def add_response(self, context: Prefix, response: Completion, reason: str) -> Node:
        """A response shares no tokens with another, since each has its own term in the loss."""
        kept = replace(response, replay=response.replay.only(["kept_sets"]), text="")
        added = self._add(Node(response.tokens, context, reason, kept))
        for node, taken in Prefix(added, len(response.tokens) - 1).upwards() if response.replay.token_count else ():
            if (known := node.replay.token_count) >= taken > 0:
                break  # a token keeps the choices of the first call that computed it
            new = response.replay.at(slice(node.position + known, node.position + taken))
            node.replay = Replay.joined([node.replay, new] if known else [new])
        return added

    def trajectory(self, trained: Sequence[Node], group: int) -> Trajectory:
        """The responses in `trained`, and what leads to them, depth first."""
        needed: dict[Node, int] = {}
        for response in trained:
            for node, taken in Prefix(response, len(response.tokens)).upwards():
                if needed.get(node, -1) >= taken:
                    break
                needed[node] = taken
        starts, branches = self._lay_out(needed)
        parts = {node: node.tokens[: needed[node]] for node in starts}
        tokens = np.concatenate(list(parts.values()))
        loss_mask = np.zeros(len(tokens), bool)
        for node in trained:
            loss_mask[starts[node] : starts[node] + len(node.tokens)] = True
        first, cut = list(starts)[1].tokens, min([int(loss_mask.argmax()), *(branch.start for branch in branches)])
        responses = [node.sampled for node in sorted(trained, key=starts.__getitem__) if node.sampled]
        return Trajectory(
            prompt=first if np.array_equal(first, tokens[:cut]) else tokens[:cut],
            response=tokens[cut:],
            loss_mask=loss_mask[cut:],
            logprobs=np.concatenate([response.logprobs for response in responses]),
            versions=np.concatenate([response.versions for response in responses]),
            finish_reason=responses[-1].finish_reason,
            group=group,
            replay=_layers_choices(parts).with_kept_sets([response.replay.kept_sets for response in responses]),
            branches=tuple(branches),
        )

    def _add(self, node: Node) -> Node:
        assert node.after
        self._children[node.after.node].append(node)
        self.size += len(node.tokens)
        return node

    def _lay_out(self, needed: dict[Node, int]) -> tuple[dict[Node, int], list[Branch]]:
        starts: dict[Node, int] = {}
        branches, size, pending = [], 0, [(self.root.node, -1)]
        while pending:
            node, parent = pending.pop()
            starts[node] = size
            if parent != size - 1:
                branches.append(Branch(size, parent, node.reason or "a parallel call"))
            children = sorted((child for child in self._children[node] if child in needed), key=lambda c: -c.position)
            pending += [(child, size + child.position - node.position - 1) for child in reversed(children)]
            size += needed[node]
        return starts, branches


def _layers_choices(parts: dict[Node, Tokens]) -> Replay:
    """A path's last token has none, and gets those of the token before it, whose experts are at least distinct."""
    rows: list[Replay] = []
    for node, tokens in parts.items():
        if (known := node.replay.at(slice(len(tokens)))).token_count:
            rows.append(known)
        if rows and known.token_count < len(tokens):
            rows.append(rows[-1].at(slice(-1, None)))
    return Replay.joined(rows).at(slice(-1))
