"""The sampler's choices, which the trainer replays so that both compute the same function."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nemo_rl.config.schema.policy import ReplayKind as ReplayKind

RoutedExperts = NDArray[np.uint8 | np.uint16]  # [tokens, MoE layers, experts a token]
# [tokens]: a `bytes` object for each, which holds the keys that its indexers selected, by position on its own path.
# It is empty within `index_topk`. They are large, and arrays that are cut or joined refer to the same objects.
Selections = NDArray[np.object_]
_BY_TOKEN: tuple[ReplayKind, ...] = ("routed_experts", "selections")
REPLAY_KINDS: tuple[ReplayKind, ...] = (*_BY_TOKEN, "kept_sets")


@dataclass(frozen=True, eq=False)
class KeptSets:
    """For each sampled token, the tokens that top-k and top-p left to choose from. An empty set was not recorded."""

    tokens: NDArray[np.int32]  # the sets, end to end
    sizes: NDArray[np.int32]  # [sampled]

    @classmethod
    def joined(cls, parts: Sequence["KeptSets"]) -> "KeptSets":
        return cls(np.concatenate([part.tokens for part in parts]), np.concatenate([part.sizes for part in parts]))

    @classmethod
    def of(cls, sets: Sequence[np.ndarray]) -> "KeptSets":
        return cls(np.concatenate([[], *sets]).astype(np.int32), np.array(list(map(len, sets)), np.int32))

    def at(self, index: np.ndarray | slice) -> "KeptSets":
        sizes, ends = self.sizes[index], self.sizes.cumsum()[index]
        return KeptSets(self.tokens[np.repeat(ends - sizes.cumsum(), sizes) + np.arange(sizes.sum())], sizes)

    def are_of(self, sampled: np.ndarray) -> bool:
        """Whether there is a set for each sampled token, and each that was recorded has its token once."""
        sizes, tokens = self.sizes, self.tokens
        if len(sizes) != len(sampled) or (sizes < 0).any() or sizes.sum() != len(tokens) or (tokens < 0).any():
            return False
        owners = np.repeat(np.arange(len(sizes)), sizes)
        return np.array_equal(owners[tokens == sampled[owners]], np.flatnonzero(sizes))


@dataclass(frozen=True, eq=False)
class Replay:
    """What an engine chose for a sequence. A kind that it was not asked for is None.

    The layers' choices are by token, for every token of prompt and response but the last. The kept sets are by label.
    """

    routed_experts: RoutedExperts | None = None
    selections: Selections | None = None
    kept_sets: KeptSets | None = None

    @classmethod
    def joined(cls, parts: Sequence["Replay"]) -> "Replay":
        """The parts end to end. Each kind is in all of them, or in none."""
        kinds = parts[0]._by_token if parts else ()
        sets = [part.kept_sets for part in parts if part.kept_sets]
        by_token = {kind: np.concatenate([getattr(part, kind) for part in parts]) for kind in kinds}
        return cls(**by_token, kept_sets=KeptSets.joined(sets) if sets else None)

    @property
    def kinds(self) -> tuple[ReplayKind, ...]:
        return tuple(kind for kind in REPLAY_KINDS if getattr(self, kind) is not None)

    def only(self, kinds: Iterable[ReplayKind]) -> "Replay":
        return Replay(**{kind: getattr(self, kind) for kind in kinds})

    def without(self, *kinds: ReplayKind) -> "Replay":
        return self.only(kind for kind in self.kinds if kind not in kinds)

    @property
    def token_count(self) -> int:
        """The number of tokens that have choices of the layers."""
        return max(map(len, self._by_token.values()), default=0)

    def at(self, tokens: np.ndarray | slice) -> "Replay":
        """The layers' choices at some tokens, without the kept sets."""
        if self.routed_experts is None and self.selections is None:
            return NO_REPLAY
        return Replay(**{kind: rows[tokens] for kind, rows in self._by_token.items()}, kept_sets=None)

    def with_kept_sets(self, sets: Sequence[KeptSets | None]) -> "Replay":
        given = [part for part in sets if part]
        assert len(given) in (0, len(sets)), "only some labels have kept sets"
        return replace(self, kept_sets=KeptSets.joined(given) if given else None)

    def continued_by(self, later: "Replay") -> "Replay":
        """Adds a later turn, which computed these tokens again. A token keeps the choices that it had first."""
        return Replay.joined([self, replace(later.at(slice(self.token_count, None)), kept_sets=later.kept_sets)])

    def interned(self, tokens: int, known: dict[bytes, bytes]) -> "Replay":
        """Its first selections become the equal objects in `known`, or join it. A group's prompt is then held once."""
        assert self.selections is not None
        selections = self.selections.copy()
        selections[:tokens] = [known.setdefault(row, row) for row in selections[:tokens]]
        return replace(self, selections=selections)

    def shared_with(self, other: "Replay", start: int, stop: int) -> int:
        """The first token from `start` at which the layers' choices differ, or `stop`."""
        for kind, rows in self._by_token.items():
            if len(differing := (rows[start:stop] != getattr(other, kind)[start:stop]).nonzero()[0]):
                stop = start + int(differing[0])
        return stop

    def key(self, tokens: int) -> Hashable:
        """Equal for records whose layers chose alike at the first `tokens` tokens."""
        parts = (rows[:tokens] for rows in self._by_token.values())
        return tuple(tuple(rows) if rows.dtype == object else rows.tobytes() for rows in parts)

    @property
    def _by_token(self) -> dict[str, np.ndarray]:
        return {kind: rows for kind in _BY_TOKEN if (rows := getattr(self, kind)) is not None}


NO_REPLAY = Replay()
