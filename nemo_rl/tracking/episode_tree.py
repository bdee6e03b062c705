"""An episode in a dump as a tree: where it branched, why, and how far sampler and trainer differ on each branch."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nemo_rl.records.dump import DumpHeader, DumpRow
from nemo_rl.records.trajectory import Branch
from nemo_rl.tracking.terminal import printable

_TOKENS_SHOWN, _DEEPEST_INDENT = 24, 8


def branch_reasons(rows: Sequence[DumpRow]) -> dict[str, int]:
    """How often each reason occurs, the commonest first."""
    return dict(Counter(branch.reason for row in rows for branch in row.trajectory.branches).most_common())


def episode_tree(header: DumpHeader, rows: Sequence[DumpRow], episode: int) -> dict[str, Any]:
    """Branch 0 begins with the prompt. A branch's `position` is the number of tokens that it shares."""
    row = rows[episode]
    t, positions = row.trajectory, row.positions
    branches = [Branch(0, -1), *t.branches]
    starts = [branch.start for branch in branches]
    labels = len(t.prompt) + np.flatnonzero(t.loss_mask)
    trainer = row.trainer_logprobs if row.replayed_logprobs is None else row.replayed_logprobs
    described = []
    for branch, stop in zip(branches, [*starts[1:], len(positions)], strict=True):
        own = (branch.start <= labels) & (labels < stop)
        first = t.response[max(0, branch.start - len(t.prompt)) : stop - len(t.prompt)][:_TOKENS_SHOWN]
        error = float(np.abs(trainer - t.logprobs)[own].mean()) if trainer is not None and own.any() else None
        described.append(
            {"parent": bisect_right(starts, branch.parent) - 1 if branch.parent >= 0 else None}
            | {"position": int(positions[branch.start]), "tokens": stop - branch.start, "sampled": int(own.sum())}
            | {"error": error, "reason": branch.reason}
            | {"text": "".join(header.token_texts.get(str(token), "") for token in first.tolist())}
        )
    return {"episode": episode, "group": t.group, "reward": t.reward, "branches": described}


def tree_lines(tree: dict[str, Any]) -> Iterator[str]:
    reward = "no reward" if tree["reward"] is None else f"reward {tree['reward']:g}"
    title = f"Episode {tree['episode']} (group {tree['group']}, {reward})"
    yield f"{title:<40}{'position':>10}{'tokens':>10}{'sampled':>10}{'mean error':>12}"
    depths: list[int] = []
    for number, branch in enumerate(tree["branches"]):
        parent = branch["parent"]
        depths.append(0 if parent is None else depths[parent] + 1)
        indent = "  " * (1 + min(depths[-1], _DEEPEST_INDENT))
        name = f"{indent}branch {number}" + ("" if parent is None else f", from {parent}")
        error = "" if branch["error"] is None else f"{branch['error']:.3g}"
        figures = "".join(f"{branch[key]:>10,}" for key in ("position", "tokens", "sampled"))
        yield f"{name:<40}{figures}{error:>12}  {printable(branch['reason'])}".rstrip()
        yield f"{indent}  {printable(branch['text'])[:70]!r}"
