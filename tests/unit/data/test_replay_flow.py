"""The sampler's choices on their way through turns, packing and dumps."""

import asyncio
import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl.data import prefix_tree
from nemo_rl.data.packing import Packing, pack_sequences
from nemo_rl.errors import UserError
from nemo_rl.records.branches import positions_of, runs_of
from nemo_rl.records.dump import DumpHeader, DumpRow, read_dump, write_dump
from nemo_rl.records.replay import KeptSets, Replay
from nemo_rl.records.trajectory import Sample, Trajectory
from tests.support.packing import pack
from tests.support.rollouts import Speaker, with_rollouts
from tests.support.trees import path_to, random_trees

HEADER = DumpHeader(1, "model", {}, 4, None, 1, 0, 0, {})


def listed(sets):
    return [part.tolist() for part in np.split(sets.tokens, sets.sizes.cumsum())[:-1]]


def with_choices(sample, rng):
    """A token's selection names its position, and now and then differs from that of an equal token."""
    positions = positions_of(runs_of(sample))[:-1]
    selections = np.array([b"%d %d" % (position, rng.random() < 0.05) for position in positions], object)
    sets = [np.r_[label, 1000 + rng.integers(99, size=3)][: rng.integers(5)] for label in sample.response]
    return replace(sample, replay=Replay(None, selections, KeptSets.of(sets).at(sample.loss_mask)))


@pytest.mark.parametrize("seed", range(6))
def test_each_label_finds_its_kept_set_and_the_selections_of_its_path(seed, monkeypatch):
    monkeypatch.setattr(prefix_tree, "LEAST_SHARED", 3)
    rng = np.random.default_rng(seed)
    samples = [with_choices(sample, rng) for sample in random_trees(seed, group_size=3, branches=seed)]
    seen = 0
    for batch in (batch for share in pack(samples, Packing([30, 400][seed % 2], None, 4), 2) for batch in share):
        previous = batch.previous_tokens()
        sets = listed(batch.replay.kept_sets) if batch.samples else []
        for index, numbers in batch.split(np.arange(len(sets)) + 1).items():
            sample = samples[index]
            labels = len(sample.prompt) + np.flatnonzero(sample.loss_mask)
            for number, label, kept in zip(numbers, labels, listed(sample.replay.kept_sets), strict=True):
                if number:
                    seen += 1
                    assert sets[number - 1] == kept
                    token = batch.scored[number - 1]
                    for source in reversed(path_to(sample, label)[:-1]):
                        assert batch.replay.selections[token] == sample.replay.selections[source]
                        token = previous[token]
    assert seen == sum(sample.loss_mask.sum() for sample in samples)


class Chooser(Speaker):
    """Like an engine in another process, it returns new objects each time. A selection names its call's turn."""

    async def generate(self, request, affinity):
        said = await super().generate(request, affinity)
        turn = np.count_nonzero(request.prompt == self.hf.eos_token_id)
        rows = [b"%4d %995d" % (turn, index) for index in range(len(request.prompt) + len(said.tokens) - 1)]
        sets = KeptSets.of([np.array([token, 500 + turn]) for token in said.tokens])
        await asyncio.sleep(0)
        return replace(said, replay=Replay(None, np.array(rows, object), sets))


def collect(prompt, env, **settings):
    async def work(stream, rollouts):
        return (await rollouts.collect(stream.take(1)))[0].trajectories

    env = {"reward": "nemo_rl.environments.toy.coin_flip"} | env
    return with_rollouts(work, lambda own: Chooser(lambda _: "ab", own), [prompt], env, inline=True, **settings)


def test_a_token_keeps_the_choices_of_the_turn_that_first_computed_it():
    (t,) = collect("q", {"step": "tests.support.rewards.chatter"}, max_turns=3)
    tokens = np.r_[t.prompt, t.response]
    turns = (tokens == t.response[-1]).cumsum()  # a response's last token is first an input in the next turn
    assert t.turns == 3
    assert [tuple(map(int, row.split())) for row in t.replay.selections] == [(n, i) for i, n in enumerate(turns[:-1])]
    labels = len(t.prompt) + np.flatnonzero(t.loss_mask)
    assert listed(t.replay.kept_sets) == [[tokens[label], 500 + turns[label - 1]] for label in labels]


@pytest.fixture(scope="module")
def group():
    return collect("q" * 200, {}, group_size=8)


def test_a_groups_prompt_has_one_copy_of_its_selections_on_the_driver_on_a_rank_and_in_a_dump(group, tmp_path):
    def held(trajectories):
        return sum({id(row): len(row) for t in trajectories for row in t.replay.selections}.values())

    once = 1000 * (len(group[0].prompt) + 8 * 2)
    assert held(group) == once
    samples = [Sample(t.prompt, t.response, t.loss_mask, replay=t.replay) for t in group]
    assert once < len(pickle.dumps(pack_sequences(samples, Packing(999, None), 1))) < 1.1 * once

    write_dump(path := tmp_path / "dump", HEADER, [DumpRow(t, [], True) for t in group])
    again = [row.trajectory for row in read_dump(path)[1]]
    assert held(again) <= once
    for ours, theirs in zip(again, group, strict=True):
        assert ours.replay.selections.tolist() == theirs.replay.selections.tolist()
        assert listed(ours.replay.kept_sets) == listed(theirs.replay.kept_sets)


def test_an_episode_without_a_response_may_lie_between_others_in_a_dump(group, tmp_path):
    none = np.zeros(0, np.int32)
    empty = Trajectory(group[0].prompt, none, none > 0, none.astype(np.float32), none, "stop", 0)
    write_dump(path := tmp_path / "dump", HEADER, [DumpRow(t, [], True) for t in (group[0], empty, group[1])])
    first, second, third = (row.trajectory.replay for row in read_dump(path)[1])
    assert not second.kinds and first.selections.tolist() == third.selections.tolist()


@pytest.mark.parametrize(
    ("column", "damage"),
    [
        ("kept_sizes", lambda cell: cell[1:]),
        ("kept_sizes", lambda cell: None),
        ("kept_tokens", lambda cell: [cell[0] + 1, *cell[1:]]),
        ("kept_tokens", lambda cell: [cell[0], cell[0], *cell[2:]]),
        ("kept_tokens", lambda cell: [cell[0], -1, *cell[2:]]),
        ("selections", lambda cell: cell[1:]),
        ("selections", lambda cell: [None, *cell[1:]]),
    ],
)
def test_choices_that_do_not_fit_their_response_are_refused(group, tmp_path, column, damage):
    write_dump(path := tmp_path / "dump", HEADER, [DumpRow(group[0], [], True)])
    (cells,) = (table := pq.read_table(path)).to_pylist()
    pq.write_table(pa.Table.from_pylist([cells | {column: damage(cells[column])}], table.schema), path)
    with pytest.raises(UserError, match="cannot be read as a rollout dump: in group"):
        read_dump(path)
