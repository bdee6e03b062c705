import json
import random
import signal
import subprocess
from pathlib import Path

import pytest

from nemo_rl.errors import UserError
from nemo_rl.suites.dashboard.folder_detail import round_steps
from nemo_rl.suites.dashboard.log_folders import short_names
from nemo_rl.suites.dashboard.watch import Watcher
from tests.support.recipes import NEMO_RL
from tests.unit.dashboard.folders import log, log_steps, start_run
from tests.unit.dashboard.nights import dashboard, record


def test_a_log_folder_is_named_by_the_shortest_end_of_its_path_that_is_its_own():
    names = {"/a/lr=1": "a/lr=1", "/b/lr=1": "b/lr=1", "/b/lr=2": "lr=2", "/c/math/logs": "math"}
    assert short_names(set(map(Path, names))) == {Path(path): name for path, name in names.items()}
    chance = random.Random(0)
    for _ in range(300):
        paths = {Path("/", *chance.choices(["a", "b", "logs"], k=chance.randint(1, 4))) for _ in range(6)}
        assert len(set(short_names(paths).values())) == len(paths)


@pytest.mark.parametrize("period", [1, 5, 7, 50])
def test_a_shorter_run_has_samples_at_the_steps_of_a_longer_one(period):
    chance = random.Random(period)
    for _ in range(100):
        short, long = (list(range(0, end * period, period)) for end in sorted(chance.sample(range(1, 400), 2)))
        kept = round_steps(long)
        assert min(len(long), 2) <= len(kept) <= 9 and (kept[0], kept[-1]) == (long[0], long[-1])
        assert {step for step in kept if step <= short[-1]} <= set(round_steps(short))


def test_a_log_folder_shows_every_metric_and_prompts_of_every_data_set(tmp_path):
    log_steps(folder := start_run(tmp_path / "run", 0, {"lr": float("inf"), "name": ""}), range(6), 0.1)
    log(folder, 6, {"train/token_mult_prob_error": 1.0000123, "ray/node.0.gpu.0.util": 9})
    _, [recipe] = dashboard(tmp_path / "page.html", tmp_path)
    [run] = recipe["runs"]
    assert recipe["configs"] == [{"lr": "Infinity", "name": '""'}]
    assert run["metrics"]["validation/dataset/sums/accuracy"] == {"steps": [0, 5], "values": [0, 0.5]}
    assert run["metrics"]["train/token_mult_prob_error"]["values"] == [1.0000123]
    assert "train/lr" in run["metrics"] and "ray/node.0.gpu.0.util" not in run["metrics"]
    responses = run["samples"][-1]["responses"]
    assert [own["group"] for own in responses[::2]] == [0, 10, 1, 11, 2, 3, 4, 5]
    assert [(own["reward"], own["group_reward"]) for own in responses[:2]] == [
        (1, pytest.approx(0.4)),
        (0, pytest.approx(0.4)),
    ]


def test_a_validation_loss_that_rises_is_a_regression(tmp_path):
    for minute, loss in enumerate([2.0, 2.01, 1.99, 1.2, 2.6]):
        log(start_run(tmp_path / f"{minute}/sft", minute, {}), 1, {"train/loss": 2, "validation/val_loss": loss})
    assert dashboard(tmp_path / "page.html", tmp_path)[0]["recipes"][0]["cells"] == "uuuuo"


def test_a_nan_in_a_metric_that_the_history_does_not_keep_is_still_a_nan(tmp_path):
    record(tmp_path, 0, status="failed", error="train/kl_penalty is NaN or infinite at step 3.")
    [item] = dashboard(tmp_path / "page.html", tmp_path)[0]["news"]
    assert [fault["kind"] for fault in item["faults"]] == ["nan"]


def test_watching_outlasts_a_missing_run_half_a_line_and_a_damaged_file(tmp_path):
    def refreshed():
        watcher.refresh()
        return json.loads((tmp_path / "page.html.live/state.js").read_text().removeprefix("receiveState(")[:-2])

    watcher = Watcher([folder := tmp_path / "run"], tmp_path / "page.html")
    assert refreshed()["notes"] == [f"Waiting for a run in {folder}."]
    log_steps(start_run(folder, 0, {"lr": 1}), [1], 0.1)
    first = refreshed()
    with (folder / "metrics.jsonl").open("a", buffering=1) as file:
        print('{"step": 2, "train/rew', end="", file=file, flush=True)
        assert (refreshed()["version"], refreshed()["notes"]) == (first["version"], [])
        print('ard": 0.2}', file=file)
        assert (second := refreshed())["version"] != first["version"]
        print("?", file=file)
    assert (damaged := refreshed())["version"] == second["version"] and "metrics.jsonl:3" in damaged["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_an_ordinary_page_and_nothing_else(tmp_path, ending):
    log_steps(start_run(tmp_path / "run", 0, {}), [1], 0.1)
    with subprocess.Popen(
        [*NEMO_RL, "dashboard", "run", "--watch"],
        cwd=tmp_path,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as command:
        first = command.stdout.readline()
        command.send_signal(ending)
        assert "updates by itself" in first and (command.stdout.read(), command.wait()) == ("Stopped watching.\n", 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dashboard.html", "run"]
    dashboard(tmp_path / "plain.html", tmp_path / "run")
    assert (tmp_path / "dashboard.html").read_text() == (tmp_path / "plain.html").read_text()


def test_what_cannot_be_watched_is_refused(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(UserError, match="only one of them"):
        dashboard(tmp_path / "page.html", tmp_path, "--watch", "--until", "2026-01-01")
    with pytest.raises(UserError, match="it is not a folder"):
        dashboard(tmp_path / "page.html", tmp_path / "metrics.jsonl", "--watch")
