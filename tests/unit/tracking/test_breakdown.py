"""`nemo-rl diagnose` on a run's log folder."""

import json
import re
import shutil

import pytest

from nemo_rl.errors import UserError
from nemo_rl.tracking.breakdown import Breakdown, MismatchPart
from nemo_rl.tracking.metrics import metrics_line
from tests.support.recipes import ROOT
from tests.unit.tracking.test_episode_tree import diagnose

FIXTURES = ROOT / "tests/fixtures"


def breakdown(step, rest=0.01):
    parts = [
        MismatchPart(cause="routing", error=0.03, standard_error=0.002, alone=0.04, note="It drives \x1b[2J."),
        MismatchPart(cause="indexer", error=None, note="Set a key."),
        MismatchPart(cause="rest", error=rest, note=""),
    ]
    return Breakdown(step=step, responses=2, tokens=1234, error=0.03 + rest, parts=parts)


def write_run(folder, logged, **launches):
    for name, breakdowns in launches.items():
        for own in breakdowns:
            own.save(folder / name)
    (folder / "metrics.jsonl").write_text("".join(metrics_line(step, breakdown(step).metrics()) for step in logged))


def test_the_newest_step_is_shown_by_cause_above_every_step(tmp_path):
    write_run(tmp_path, [2, 10], exp_001=[breakdown(2, rest=0.07), breakdown(10)])
    text = diagnose(tmp_path)
    assert text.startswith("At step 10,") and "1,234 tokens" in text and "\x1b" not in text
    for row in ("routing 0.03 0.002 75% 0.04", "indexer not measured", "rest 0.01 25%", "2 0.1 - 0.03 - - 0.07"):
        assert row in [" ".join(line.split()) for line in text.splitlines()]
    assert re.search(r"rest +0.07 +70%", diagnose(tmp_path, "--step", 2))
    assert breakdown(2).metrics() == {"mismatch/total": 0.04, "mismatch/routing": 0.03, "mismatch/rest": 0.01}


def test_steps_that_a_resume_replaced_are_left_out_and_one_that_the_guard_stopped_is_not(tmp_path):
    first, second = [breakdown(step) for step in (1, 20, 23, 40)], [breakdown(20, rest=0.5), breakdown(27)]
    write_run(tmp_path, [1, 20], exp_001=first, exp_002=second)
    history = json.loads(diagnose(tmp_path, "--json"))["history"]
    assert [(own["step"], own["error"]) for own in history] == [(1, 0.04), (20, 0.53), (27, 0.04)]
    assert json.loads(diagnose(tmp_path / "exp_001", "--json"))["step"] == 40


@pytest.mark.parametrize(
    ("damage", "arguments", "expected"),
    [
        (lambda text: text[:-9], [], "it is damaged"),
        (lambda text: text.replace('"error":0.04', '"error":NaN'), [], "it is damaged"),
        (lambda text: text.replace('"format_version":1', '"format_version":2'), [], "it has format 2"),
        (str, ["--step", 3], "The nearest that it has: 1."),
        (str, ["--episode", 0], "--episode needs a dump"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, damage, arguments, expected):
    write_run(tmp_path, [1], exp_001=[breakdown(1)])
    path = tmp_path / "exp_001/mismatch_step1.json"
    path.write_text(damage(path.read_text()))
    with pytest.raises(UserError, match=expected):
        diagnose(tmp_path, *arguments)


def test_what_has_no_breakdown_says_how_to_get_one(tmp_path):
    with pytest.raises(UserError, match=r"mismatch_breakdown\.period=1"):
        diagnose(shutil.copytree(FIXTURES / "run_format_1/log_dir", tmp_path / "old"))
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(UserError, match=r"Name a run's logger\.log_dir"):
            diagnose(path)
    text = diagnose(FIXTURES / "dump_format_2")
    assert "By position" in text and "no breakdown by cause" in text


def test_format_1_opens_whole_and_has_all_of_todays_keys():
    stored = json.loads((FIXTURES / "mismatch_format_1/mismatch_step1.json").read_text())
    assert json.loads(diagnose(FIXTURES / "mismatch_format_1", "--json"))["breakdown"] == stored
