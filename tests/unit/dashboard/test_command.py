import json
import os
import socket
import time

import pytest

from nemo_rl.errors import UserError
from nemo_rl.suites.accept import accept_levels
from nemo_rl.suites.dashboard import detail
from nemo_rl.tracking.status import StatusFile
from tests.support.recipes import ROOT
from tests.unit.dashboard.nights import FIRST, commit, dashboard, record


def test_the_news_of_a_night_and_of_an_earlier_one(tmp_path, caplog):
    caplog.set_level("INFO")
    for night in range(5):
        record(tmp_path, night, "new", reward=0.8 if night < 4 else 0.5)
        record(tmp_path, night, "old", status="passed" if night < 2 else "unfinished")
        record(tmp_path, night, "mended", status="failed" if night == 1 else "passed")
        record(tmp_path, min(night, 3), "skipped")
    record(tmp_path, 3, "weekly", suite="release")
    record(tmp_path, 0, "mended", started=FIRST.replace(hour=9))
    overview, _ = dashboard(tmp_path / "page.html", tmp_path, tmp_path)
    news = [(item["recipe"], item["kind"], item["first_bad"]["commit"]) for item in overview["news"]]
    assert news == [("mended", "ended", commit(1)), ("new", "new", commit(4)), ("old", "still", commit(2))]
    assert [row["cells"] for row in overview["recipes"]] == ["ppfppp", "p.pppo", "p.pxxx", "p.ppp.", "....p."]
    assert overview["absent"] == {"skipped": "2026-01-04"} and "new since 2026-01-05, commit 0004cccccc" in caplog.text
    overview, _ = dashboard(tmp_path / "page.html", tmp_path, "--until", "2026-01-02")
    assert [(item["recipe"], item["kind"]) for item in overview["news"]] == [("mended", "new")]


def test_only_the_newest_runs_and_a_regressions_ends_carry_detail(tmp_path, monkeypatch):
    monkeypatch.setattr(detail, "RUNS_WITH_CURVES", 2)
    monkeypatch.setattr(detail, "RUNS_WITH_SAMPLES", 1)
    for night in range(40):
        record(tmp_path, night, status="failed" if night == 15 else "passed")
    _, [recipe] = dashboard(tmp_path / "page.html", tmp_path)
    assert [index for index, run in enumerate(recipe["runs"]) if "samples" in run] == [14, 15, 39]
    assert [index for index, run in enumerate(recipe["runs"]) if "curves" in run] == [*range(4, 16), *range(29, 40)]
    assert recipe["runs"][15]["reference"] == list(range(5, 15))


def test_log_folders_of_format_1_open_and_those_of_one_name_are_one_recipe(tmp_path):
    sample = {"group": 0, "prompt": "2+2?", "response": "4", "finish_reason": "stop", "reward": 1.0}
    sample["components"] = {"odd": float("nan")}
    for folder in ("monday/math/logs", "tuesday/math/logs", "mine"):
        (launch := tmp_path / folder / "exp_001").mkdir(parents=True)
        (launch.parent / "metrics.jsonl").write_text('{"step": 1, "train/reward": 0.5, "format_version": 1}\n')
        (launch / "train_data_step1.jsonl").write_text(json.dumps(sample | {"format_version": 1}) + "\n")
    overview, recipes = dashboard(tmp_path / "page.html", tmp_path)
    assert [(row["name"], row["cells"].count("u")) for row in overview["recipes"]] == [("math", 2), ("mine", 1)]
    (run,) = recipes[1]["runs"]
    assert run["levels"] == {"reward": 0.5} and run["samples"][0]["responses"][0]["prompt"] == "2+2?"


def test_a_history_of_format_1_opens_whole(tmp_path):
    """Its third night reran the commit of the first."""
    overview, [recipe] = dashboard(tmp_path / "page.html", ROOT / "tests/fixtures/history_format_1")
    [item], runs = overview["news"], recipe["runs"]
    assert overview["headline"]["text"] == "1 recipe still broken" and item["changes"] == [["grpo.seed", "1", "2"]]
    assert (item["first_bad"]["subject"], item["last_good"]["key"]) == ("Change the loss", "2026-03-03")
    assert [(own["state"], own["checks"][0]["value"]) for own in runs] == [
        *(("passed", "0.8"), ("failed", "0.4"), ("passed", "0.8"))
    ]
    assert runs[1]["curves"]["reward"] == {"steps": [1, 2, 3, 4], "values": [0.1, 0.2, 0.3, 0.4]}
    assert [own["response"] for own in runs[1]["samples"][0]["responses"]] == ["4", "5"]


def log_folder(root, minute, reward=0.8, **status):
    (folder := root / f"{minute}/math/exp_001").mkdir(parents=True)
    (folder / "config.yaml").write_text("grpo: {seed: 1}")
    os.utime(folder / "config.yaml", (FIRST.replace(hour=12, minute=minute).timestamp(),) * 2)
    if reward != "none":
        (folder.parent / "metrics.jsonl").write_text(json.dumps({"step": 1, "train/reward": reward}) + "\n")
    StatusFile(folder.parent, last_step=9).update(step=1, **status)
    return folder.parent


@pytest.mark.parametrize(
    ("ending", "letter", "error"),
    [
        ({"phase": "failed", "error": "Out of memory."}, "x", "It stopped at step 1 of 9.\nOut of memory."),
        ({"phase": "failed", "error": "No data.", "reward": "none"}, "x", "It stopped at step 1 of 9.\nNo data."),
        ({"phase": "refit", "pid": 2**22 + 1}, "x", "It was killed, or hangs, at step 1 of 9, during refit."),
        ({"phase": "refit"}, "r", ""),
        ({"phase": "refit", "pid": 2**22 + 1, "host": f"not-{socket.gethostname()}"}, "r", ""),
        ({"phase": "paused", "pid": 2**22 + 1}, "r", ""),
        ({"phase": "finished", "reward": None}, "f", "train/reward is NaN or infinite by step 1."),
    ],
)
def test_a_log_folder_says_how_its_run_ended_and_only_a_whole_one_is_healthy(tmp_path, ending, letter, error):
    for minute in (0, 1, 3):
        log_folder(tmp_path, minute, phase="finished")
    log_folder(tmp_path, 2, **{"reward": 0.1} | ending)
    log_folder(tmp_path, 4, reward=0.5, phase="finished")
    overview, [recipe] = dashboard(tmp_path / "page.html", tmp_path)
    assert overview["recipes"][0]["cells"] == f"uu{letter}uo" and recipe["runs"][2]["error"] == error
    assert recipe["runs"][4]["reference"] == [0, 1, 3]


def test_a_run_on_another_machine_that_fell_silent_did_not_finish(tmp_path, monkeypatch):
    log_folder(tmp_path, 0, phase="refit", host=f"not-{socket.gethostname()}")
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert dashboard(tmp_path / "page.html", tmp_path)[0]["headline"]["text"] == "1 recipe broke"


def test_accepting_ends_a_slowdown_and_no_other_fault_and_outlasts_collecting_again(tmp_path):
    for night in range(5):
        record(tmp_path, night, "slow", generation=6 if night < 3 else 16)
        record(tmp_path, night, "failing", status="failed")
    with pytest.raises(UserError, match=r"(?s)failing: no such recipe.*that is: slow"):
        accept_levels(tmp_path, ["slow", "failing"])
    assert dashboard(tmp_path / "page.html", tmp_path)[0]["headline"]["text"] == "2 recipes still broken"
    accept_levels(tmp_path, ["slow"])
    for night in (4, 5):
        record(tmp_path, night, "slow", generation=16)
    overview, _ = dashboard(tmp_path / "page.html", tmp_path)
    assert [(own["recipe"], own["ending"]) for own in overview["news"]] == [("failing", "open"), ("slow", "accepted")]
    assert overview["recipes"][1]["cells"] == "pppoop"


@pytest.mark.parametrize(
    ("arguments", "output", "message"),
    [
        (["absent"], "page.html", "absent: it is not a folder"),
        (["history", "empty"], "page.html", "empty: it holds no history"),
        (["damaged"], "page.html", r"x\.run\.json\.gz: it cannot be read"),
        (["history", "--until", "2020-01-01"], "page.html", "every run is later"),
        (["history"], "page.html/below.html", "cannot be written"),
        (["history"], "metrics.jsonl", "End its name with .html"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_the_old_page(tmp_path, monkeypatch, arguments, output, message):
    monkeypatch.chdir(tmp_path)
    record(tmp_path / "history", 0)
    (tmp_path / "empty").mkdir()
    (tmp_path / "damaged/a").mkdir(parents=True)
    (tmp_path / "damaged/a/x.run.json.gz").write_text("?")
    (tmp_path / "page.html").write_text("yesterday's")
    with pytest.raises(UserError, match=message):
        dashboard(tmp_path / output, *arguments)
    assert (tmp_path / "page.html").read_text() == "yesterday's"
