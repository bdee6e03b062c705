"""Diagnosing the training-inference mismatch in a dump: where the log-probabilities differ, and the likely cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from nemo_rl.records.dump import DumpHeader, DumpRow
from nemo_rl.tracking.breakdown import NEGLIGIBLE

_BANDS, _TOKENS_SHOWN, _LEAST_TOKENS = 8, 10, 16
_STANDS_OUT = 3  # a ratio of two errors


@dataclass(frozen=True)
class DumpedTokens:
    """The sampler's and the trainer's log-probability of each token in the loss mask."""

    ids: np.ndarray
    positions: np.ndarray
    sampler: np.ndarray
    trainer: np.ndarray  # as the loss saw them: with the engine's choices replayed, if the run replayed any
    without_replay: np.ndarray | None

    @classmethod
    def of(cls, rows: Sequence[DumpRow]) -> "DumpedTokens":
        trajectories = [row.trajectory for row in rows]
        replayed = rows[0].replayed_logprobs is not None
        trainer = np.concatenate([row.trainer_logprobs for row in rows])
        return cls(
            np.concatenate([t.response[t.loss_mask] for t in trajectories]),
            np.concatenate([row.positions[len(row.trajectory.prompt) :][row.trajectory.loss_mask] for row in rows]),
            np.concatenate([t.logprobs for t in trajectories]).astype(np.float64),
            np.concatenate([row.replayed_logprobs for row in rows]) if replayed else trainer,
            trainer if replayed else None,
        )

    def summary(self, chosen: Any = slice(None)) -> dict[str, Any]:
        differences = (self.trainer - self.sampler)[chosen]
        summary = {"tokens": len(differences), "error": np.abs(differences).mean(), "bias": differences.mean()}
        summary["worst"] = np.abs(differences).max()
        if self.without_replay is not None:
            summary["error_without_replay"] = np.abs(self.without_replay - self.sampler)[chosen].mean()
        return {name: value if isinstance(value, int) else float(value) for name, value in summary.items()}


def explain(header: DumpHeader, rows: Sequence[DumpRow]) -> dict[str, Any]:
    """The report of `nemo-rl diagnose`. `rows` must have the trainer's log-probabilities."""
    tokens = DumpedTokens.of(rows)
    # A token at position p is predicted from p keys, so selection starts to matter past index_topk.
    is_sparse = tokens.positions > (header.index_topk or np.inf)
    sides = {"up to index_topk": ~is_sparse, "beyond index_topk": is_sparse} if header.index_topk else {}
    edges = np.unique(np.linspace(tokens.positions.min(), tokens.positions.max() + 1, _BANDS + 1).astype(int))
    bands = {f"{a} to {b - 1}": (a <= tokens.positions) & (tokens.positions < b) for a, b in pairwise(edges)}
    totals = np.bincount(tokens.ids, np.abs(tokens.trainer - tokens.sampler))
    worst = (token for token in np.argsort(-totals)[:_TOKENS_SHOWN] if (tokens.ids == token).any())
    report: dict[str, Any] = {
        "step": header.step,
        "index_topk": header.index_topk,
        "all": tokens.summary(),
        "by_attention": {name: tokens.summary(mask) for name, mask in sides.items() if mask.any()},
        "by_position": {name: tokens.summary(mask) for name, mask in bands.items() if mask.any()},
        "by_token": {f"{t} {header.token_texts.get(str(t))!r}": tokens.summary(tokens.ids == t) for t in worst},
    }
    oldest = min(int(row.trajectory.versions.min(initial=header.step)) for row in rows)
    return report | {"findings": list(_findings(report, header.step - 1 - oldest))}


def _findings(report: dict[str, Any], staleness: int) -> Iterator[str]:
    whole = report["all"]
    error, unreplayed = whole["error"], whole.get("error_without_replay")
    if unreplayed is not None and unreplayed >= NEGLIGIBLE:
        share = max(0, 1 - error / unreplayed)
        yield f"Replay removes {share:.0%} of the error: it goes from {unreplayed:.3g} to {error:.3g}."
    if error < NEGLIGIBLE:
        yield "Sampler and trainer agree."
        return
    findings = list(_concentrations(report))
    if staleness > 0:
        findings.append(f"The responses came from weights up to {staleness} step(s) older than the trainer's.")
    yield from findings or [
        "The error is spread evenly. About 0.01 is usual in bfloat16, and 0.05 with FP8; far more means other weights, "
        "another temperature or a different layer."
    ]


def _concentrations(report: dict[str, Any]) -> Iterator[str]:
    whole, sides = report["all"], list(report["by_attention"].values())
    has_both = len(sides) == 2 and min(side["tokens"] for side in sides) >= _LEAST_TOKENS
    if has_both and sides[1]["error"] > _STANDS_OUT * sides[0]["error"]:
        yield (
            f"The error rises from {sides[0]['error']:.3g} to {sides[1]['error']:.3g} beyond index_topk: the two "
            "select other keys. Compare the indexer's RoPE style, its precision, and which layers share an index."
        )
    name, top = next(iter(report["by_token"].items()))
    frequency = top["tokens"] / whole["tokens"]
    share = frequency * top["error"] / whole["error"]
    if share > max(0.5, _STANDS_OUT * frequency):
        yield (
            f"Token {name} is {frequency:.1%} of the tokens, and has {share:.0%} of the error. Look for a stop token, "
            "a logit bias or a penalty that only the engine applies."
        )
