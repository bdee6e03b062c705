"""Episodes that branch, in a dump and in `nemo-rl diagnose`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from nemo_rl.cli.main import app
from nemo_rl.errors import UserError
from nemo_rl.records.dump import DumpHeader, DumpRow, read_dump, write_dump
from nemo_rl.records.trajectory import Branch, Trajectory

# The paths are abcDE, abcDfG, abcDfH and iJ. A capital was sampled.
TOKENS = np.arange(10, dtype=np.int32)
BRANCHES = (Branch(5, 3, "edited"), Branch(7, 5, "again \x1b[2J"), Branch(8, -1, "edited"))
MASK, ZEROS = np.array([1, 1, 0, 1, 1, 0, 1], bool), np.zeros(5, np.float32)
TREE = Trajectory(TOKENS[:3], TOKENS[3:], MASK, ZEROS, ZEROS.astype(np.int32), "stop", 4, reward=1, branches=BRANCHES)
CRASHED = Trajectory(TOKENS[:3], TOKENS[:0], MASK[:0], ZEROS[:0], TOKENS[:0], "stop", 4)
HEADER = DumpHeader(1, "m", {}, 4, None, 1, 0, 1, {str(token): text for token, text in enumerate("abcDEfGHiJ")})


def dumped(folder, tree=TREE, scores=(0, 0, 0.5, 0.25, 0)):
    scores = scores and np.array(scores, np.float32)
    write_dump(folder / "step_1.parquet", HEADER, [DumpRow(CRASHED, [], True), DumpRow(tree, [], True, scores)])
    return folder / "step_1.parquet"


def diagnose(*arguments):
    return CliRunner().invoke(app, ["diagnose", *map(str, arguments)], catch_exceptions=False).stdout


def test_a_position_counts_along_the_path(tmp_path):
    crashed, row = read_dump(path := dumped(tmp_path))[1]
    assert row.trajectory.branches == BRANCHES and not len(crashed.trajectory.response)
    assert row.positions.tolist() == [0, 1, 2, 3, 4, 4, 5, 5, 0, 1]
    report = json.loads(diagnose(path, "--json"))
    assert [(side["tokens"], side["error"]) for side in report["by_attention"].values()] == [(3, 0), (2, 0.375)]
    assert report["branch_reasons"] == {"edited": 2, "again \x1b[2J": 1}
    assert [list(branch.values()) for branch in report["tree"]["branches"]] == [
        [None, 0, 5, 2, 0, "", "DE"],
        [0, 4, 2, 1, 0.5, "edited", "fG"],
        [1, 5, 1, 1, 0.25, "again \x1b[2J", "H"],
        [None, 0, 2, 1, 0, "edited", "iJ"],
    ]


def test_a_tree_is_shown_without_the_trainers_logprobs_too(tmp_path):
    text = diagnose(path := dumped(tmp_path, scores=None))
    assert "Episode 1 (group 4, reward 1)" in text and "      branch 2, from 1" in text and "\x1b" not in text
    assert "Episode 0 (group 4, no reward)" in diagnose(path, "--episode", 0)
    with pytest.raises(UserError, match="a number from 0 to 1"):
        diagnose(path, "--episode", 2)


@pytest.mark.parametrize("branches", [[(2, 0)], [(10, 0)], [(5, 5)], [(5, -2)], [(7, 0), (5, 0)], [(None, 0)]])
def test_branches_that_form_no_tree_are_refused(tmp_path, branches):
    with pytest.raises(UserError, match="cannot be read as a rollout dump"):
        read_dump(dumped(tmp_path, replace(TREE, branches=tuple(Branch(*branch) for branch in branches))))
