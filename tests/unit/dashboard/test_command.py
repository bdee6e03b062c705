import base64
import gzip
import json
import re

import pytest
from typer.testing import CliRunner

from nemo_rl.cli.dashboard import app
from nemo_rl.dashboard import detail
from nemo_rl.errors import UserError
from tests.unit.dashboard.nights import FIRST, commit, record


def dashboard(output, *arguments):
    CliRunner().invoke(app, [*map(str, arguments), "--output", str(output)], catch_exceptions=False)
    page = output.read_text()
    packed = re.findall(r'class="recipe-data" value="(.*?)"', page)
    overview = json.loads(re.search(r'id="overview">(.*?)</script>', page)[1])
    return overview, [json.loads(gzip.decompress(base64.b64decode(own))) for own in packed]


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
    assert overview["absent"] == ["skipped"] and "new since 2026-01-05, commit 0004cccccc" in caplog.text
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
