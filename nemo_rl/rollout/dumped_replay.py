"""Whether the choices in a dump can be replayed by a run's model."""

from pathlib import Path

import numpy as np

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.architecture import Architecture
from nemo_rl.records.branches import runs_of
from nemo_rl.records.dump import DumpHeader, DumpRow

_REMEDY = "Turn it off, or write the dumps with it on."


def check_replay(
    path: Path, header: DumpHeader, rows: list[DumpRow], policy: PolicyConfig, model: Architecture
) -> None:
    """Each of `rows` has a response. A dump may lack kept sets, since earlier releases recorded none."""
    if policy.router_replay.enabled and not all(_has_routed_experts(row, header, model) for row in rows):
        raise refuse("policy.router_replay.enabled", f"{path} holds no routes of this model.", _REMEDY)
    if policy.indexer_replay.enabled and not all(_has_selections(row, header, model) for row in rows):
        raise refuse("policy.indexer_replay.enabled", f"{path} holds no selections of this model.", _REMEDY)
    sets = [sets for row in rows if (sets := row.trajectory.replay.kept_sets)]
    fits = len(sets) in (0, len(rows)) and all(part.tokens.max(initial=0) < model.vocab_size for part in sets)
    if "kept_sets" in policy.replay_kinds and not fits:
        raise refuse("policy.sampling_replay.enabled", f"The kept sets in {path} do not fit this model.", _REMEDY)


def _has_routed_experts(row: DumpRow, header: DumpHeader, model: Architecture) -> bool:
    ids, experts = row.trajectory.replay.routed_experts, model.experts.count if model.experts else 0
    return header.route_shape == model.route_shape and ids is not None and bool(ids.max() < experts)


def _has_selections(row: DumpRow, header: DumpHeader, model: Architecture) -> bool:
    selections, indexer = row.trajectory.replay.selections, model.indexer
    if selections is None or not indexer or header.index_topk != indexer.top_k:
        return False
    runs, positions = runs_of(row.sample), row.positions[:-1]
    is_input = np.ones(len(positions) + 1, bool)
    is_input[list({run.stop - 1 for run in runs} - {run.parent for run in runs})] = False
    layers = sum(layer < model.num_layers for layer in indexer.layers)
    expected = layers * (positions // 8 + 1) * (positions >= indexer.top_k)
    return bool((np.fromiter(map(len, selections), int) == expected)[is_input[:-1]].all())
