"""The tokens of one micro-batch, as a tree that holds each shared prefix once.

A node is an input token together with the token that follows it. Paths therefore part one token before they differ,
and all of a node's children have the same input, which the MTP layer needs.
"""

from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_rl.records.branches import TokenRun
from nemo_rl.records.replay import Replay
from nemo_rl.records.trajectory import Tokens

LEAST_SHARED = 64  # tokens that happen to be equal are shared from this many, which is one tile of attention


@dataclass(slots=True)
class TokenPath:
    tokens: Tokens  # [nodes + 1]: the last is no input
    replay: Replay  # [nodes]

    def __len__(self) -> int:
        return len(self.tokens) - 1

    def cut(self, start: int, stop: int) -> "TokenPath":
        return TokenPath(self.tokens[start : stop + 1], self.replay.at(slice(start, stop)))

    def shared_with(self, other: "TokenPath") -> int:
        """The number of equal nodes at the start. Nodes at which the engine chose differently are replayed apart."""
        return self.replay.shared_with(other.replay, 0, max(0, common_length(self.tokens, other.tokens) - 1))

    def key(self) -> Hashable:
        """Equal for paths that share `LEAST_SHARED` nodes."""
        return self.tokens[: LEAST_SHARED + 1].astype(np.int32, copy=False).tobytes(), self.replay.key(LEAST_SHARED)


class PrefixTree:
    """Nodes are numbered as they are added. Unless it `matches`, paths share only the parents that they name."""

    def __init__(self, matches: bool) -> None:
        self.runs: list[TokenRun] = []
        self.paths: list[TokenPath] = []  # one for each run
        self._matches = matches
        self._first_nodes: dict[tuple[int, Hashable], int] = {}  # of the runs, by parent and key

    def add(self, path: TokenPath, parent: int) -> NDArray[np.int64]:
        """Returns the numbers of the path's nodes. Its first follows the node `parent`, or nothing if that is -1."""
        nodes, done = np.empty(len(path), np.int64), 0
        while self._matches and len(path) >= LEAST_SHARED:
            first, count = self._match(path, parent)
            if not count:
                self._first_nodes[parent, path.key()] = self._size
                break
            nodes[done : done + count] = np.arange(first, first + count)
            path, parent, done = path.cut(count, len(path)), first + count - 1, done + count
        if len(path):
            nodes[done:] = np.arange(self._size, self._size + len(path))
            self.runs.append(TokenRun(self._size, self._size + len(path), parent))
            self.paths.append(path)
        return nodes

    @property
    def _size(self) -> int:
        return self.runs[-1].stop if self.runs else 0

    def _match(self, path: TokenPath, parent: int) -> tuple[int, int]:
        """The first node and the length of a long match, in a run that follows `parent` or in the rest of its own."""
        first = self._first_nodes.get((parent, path.key()), parent + 1)
        index = bisect_right(self.runs, first, key=lambda run: run.start) - 1
        if index < 0 or (first == self.runs[index].start and self.runs[index].parent != parent):
            return first, 0
        known = self.paths[index]
        count = path.shared_with(known.cut(first - self.runs[index].start, len(known)))
        return first, count if count >= LEAST_SHARED else 0


def common_length(first: Tokens, second: Tokens) -> int:
    differs = first[: len(second)] != second[: len(first)]
    return index if len(differs) and differs[index := int(differs.argmax())] else len(differs)
