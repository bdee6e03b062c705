import gzip
import json
import logging
import math
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.errors import UserError
from nemo_rl.tracking import relay
from nemo_rl.tracking.tensorboard import TensorBoard
from nemo_rl.tracking.tracker import Tracker
from tests.support.processes import wait_until
from tests.support.recipes import read_metrics


@pytest.fixture(autouse=True)
def patient(monkeypatch, caplog):
    monkeypatch.setattr(relay, "CLOSE_SECONDS", 600)
    monkeypatch.setattr(relay, "RETRY_SECONDS", 0.05)
    caplog.set_level(logging.INFO)


@pytest.fixture
def wandb(monkeypatch, tmp_path_factory):
    """Offline, with no login, and with a home of its own."""
    import wandb

    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    own = {"HOME": home, "NETRC": home / "netrc", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for name, value in (own | {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}).items():
        monkeypatch.setenv(name, str(value))
    relays, start_relay = [], relay.Relay.__init__
    monkeypatch.setattr(relay.Relay, "__init__", lambda self, *args: (start_relay(self, *args), relays.append(self))[0])
    yield wandb
    for left in relays:  # after a failure, one would go on trying once these variables are gone
        left.close(run_failed=True) if left._thread.is_alive() else None
    wandb.teardown()
    wandb.sdk.lib.wbauth.unauthenticate_session(update_settings=False)


def start(folder, after, **switches):
    config = LoggerConfig(log_dir=str(folder), wandb={}, gpu_monitoring={}, **switches)
    tracker = Tracker(config, {"grpo": {"seed": 1}}, last_step=9)
    tracker.continue_after(after)
    return tracker


def log(tracker, *steps):
    """Each launch has values of its own, so that a stale one shows."""
    launch = int(tracker.folder.name[-3:])
    for step in steps:
        metrics = {"train/loss": launch + step / 7, "train/grad_norm": math.nan if step == 2 else step}
        tracker.log(step, metrics | ({"train/rare": 0.25} if step % 2 == 0 else {}))


def launch(folder, steps, **switches):
    tracker = start(folder, max(steps[0] - 1, 0), **switches)
    log(tracker, *steps)
    tracker.close()


def points(rows, key="step"):
    return sorted(
        (name, row[key], "NaN" if value is None or math.isnan(float(value)) else float(value))
        for row in rows
        for name, value in row.items()
        if name.startswith("train/")
    )


def assert_tensorboard_agrees(folder, run="exp_001"):
    (file,) = (folder / run).rglob("events.out.tfevents.*")
    events = EventAccumulator(str(file), purge_orphaned_data=False).Reload()
    found = [{"step": e.step, name: e.value} for name in events.Tags()["scalars"] for e in events.Scalars(name)]
    rows = [{k: v if k == "step" or v is None else np.float32(v) for k, v in r.items()} for r in read_metrics(folder)]
    assert points(found) == points(rows) != []


def wandb_history(folder):
    """The ids of the offline runs and their rows, through W&B's own reader."""
    ids, rows = set(), []
    for file in sorted(folder.glob("exp_*/wandb/offline-run-*/*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "history", "--keys", "train/*", str(file)]
        answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        ids.add(file.stem)
        rows += answer["rows"]
    return ids, rows


def test_both_loggers_hold_the_values_of_metrics_jsonl_across_resumes(tmp_path, wandb, caplog):
    both = {"tensorboard_enabled": True, "wandb_enabled": True}
    launch(tmp_path, (0, 1, 2, 3), **both)
    launch(tmp_path, (4, 5), **both)
    assert_tensorboard_agrees(tmp_path)
    before = read_metrics(tmp_path)
    launch(tmp_path, (4, 5, 6), **both)  # from an earlier checkpoint
    assert_tensorboard_agrees(tmp_path)
    ids, rows = wandb_history(tmp_path)
    assert len(ids) == 1 and points(rows, "_step") == points(before + read_metrics(tmp_path)[-1:])
    assert "keeps the values that it has of steps 4 to 5" in caplog.text and "is down" not in caplog.text


def test_a_second_line_of_the_last_step_reaches_every_logger_and_survives_a_resume(tmp_path, wandb, caplog):
    tracker = start(tmp_path, 0, tensorboard_enabled=True, wandb_enabled=True)
    log(tracker, 1, 2)
    tracker.log(2, {"validation/accuracy": 0.75})
    tracker.close()
    assert "step 2 validation | accuracy 0.750" in caplog.text and "is down" not in caplog.text
    assert b"validation/accuracy" in next(tmp_path.glob("exp_001/wandb/offline-run-*/*.wandb")).read_bytes()

    launch(tmp_path, (3,), tensorboard_enabled=True)
    assert [row["step"] for row in read_metrics(tmp_path)] == [1, 2, 2, 3]
    assert_tensorboard_agrees(tmp_path)
    (event,) = EventAccumulator(str(tmp_path / "exp_001/tensorboard")).Reload().Scalars("validation/accuracy")
    assert (event.step, event.value) == (2, 0.75)


def test_a_resume_takes_steps_back_from_tensorboard_and_a_new_run_leaves_the_old_one(tmp_path):
    launch(tmp_path, (1, 2, 3, 4), tensorboard_enabled=True)
    launch(tmp_path, (2,), tensorboard_enabled=True)
    assert_tensorboard_agrees(tmp_path)
    launch(tmp_path, (1,), tensorboard_enabled=True)
    assert_tensorboard_agrees(tmp_path, "exp_003")
    assert len(list(tmp_path.rglob("events.out.*"))) == 2


def test_a_logger_turned_on_in_a_folder_without_run_json_gets_the_earlier_steps(tmp_path):
    launch(tmp_path, (1, 2))
    (tmp_path / "run.json").unlink()
    launch(tmp_path, (3,), tensorboard_enabled=True)
    assert_tensorboard_agrees(tmp_path, "exp_002")


def test_tensorboard_catches_up_after_outages_at_the_start_and_later(tmp_path, caplog):
    tracker = Tracker(LoggerConfig(log_dir=str(tmp_path), wandb={}, gpu_monitoring={}, tensorboard_enabled=True), {}, 9)
    folder = tracker.folder / "tensorboard"
    folder.touch()
    tracker.continue_after(0)
    for outage in (1, 2):
        log(tracker, outage)
        wait_until(lambda n=outage: caplog.text.count("TensorBoard is down") == n, seconds=300)
        folder.unlink()
        wait_until(lambda n=outage: caplog.text.count("TensorBoard is back") == n, seconds=300)
        if outage == 1:
            folder.rename(tmp_path / "lost")
            folder.touch()
    tracker.close()
    assert_tensorboard_agrees(tmp_path)


def test_a_logger_that_hangs_holds_up_neither_a_step_nor_the_end(tmp_path, monkeypatch, caplog):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(TensorBoard, "write", lambda *_: (entered.set(), released.wait()))
    monkeypatch.setattr(relay, "CLOSE_SECONDS", 0)
    tracker = start(tmp_path, 0, tensorboard_enabled=True)
    log(tracker, 1)
    entered.wait()
    monkeypatch.setattr(relay, "SILENCE_SECONDS", 0)
    log(tracker, 2, 3)
    tracker.close()
    assert len(read_metrics(tmp_path)) == 3 and caplog.text.count("TensorBoard is down (it has given no answer") == 1
    assert "TensorBoard did not get every step" in caplog.text
    released.set()


class Server(ThreadingHTTPServer):
    """As much of W&B's service as a run needs, on loopback."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.is_up, self.refused, self.runs, self.rows = True, False, set(), []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def answer(self, request):
        variables = request.get("variables") or {}
        if "files" in request:
            self.rows += map(json.loads, (request["files"] or {}).get("wandb-history.jsonl", {}).get("content", ()))
        project = {"id": "p", "name": "grpo-dev", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in request.get("query", ""):
            self.runs |= {variables["name"]} if variables.get("name") else set()
            return {"upsertBucket": {"bucket": {"id": "b", "name": variables.get("name"), "project": project}}}
        if "createRunFiles" in request.get("query", ""):
            files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        if "historyTail" in request.get("query", "") and self.rows:
            bucket = {
                "id": "b",
                "name": variables["name"],
                "historyLineCount": len(self.rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(self.rows[-1])]),
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": bucket}}
        return {"viewer": {"id": "v", "entity": "team", "username": "someone"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        reply = json.dumps({"data": self.server.answer(request)} if self.server.is_up else {}).encode()
        self.server.refused |= not self.server.is_up
        self.send_response(200 if self.server.is_up else 503)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(wandb, monkeypatch):
    with Server() as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        wandb.teardown()
        server.shutdown()


def test_a_missing_api_key_is_the_users_mistake(tmp_path, server):
    with pytest.raises(UserError, match="no API key"):
        start(tmp_path, 0, wandb_enabled=True)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # W&B's, when its helper dies
def test_the_wandb_server_gets_each_step_once_despite_an_outage_and_a_dead_helper(
    tmp_path, server, monkeypatch, caplog
):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    launch(tmp_path, (1, 2), wandb_enabled=True)
    assert points(server.rows, "_step") == points(read_metrics(tmp_path))

    server.is_up = False
    tracker = start(tmp_path, 2, wandb_enabled=True)
    log(tracker, 3, 4)
    wait_until(lambda: server.refused, seconds=300)
    with monkeypatch.context() as hurried:
        hurried.setattr(relay, "CLOSE_SECONDS", 0)
        tracker.close()
    assert "W&B did not get every step" in caplog.text
    server.is_up = True
    wait_until(lambda: all(thread.name != "W&B" for thread in threading.enumerate()), seconds=300)

    caplog.clear()
    tracker = start(tmp_path, 4, wandb_enabled=True)
    log(tracker, 5)
    wait_until(lambda: json.loads((tmp_path / "run.json").read_text())["wandb_next_step"] == 6, seconds=300)
    helpers = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
    for helper in helpers:
        helper.kill()
    log(tracker, 6)
    tracker.close()
    assert "W&B is down" in caplog.text and "W&B is back" in caplog.text
    assert len(server.runs) == 1 and points(server.rows, "_step") == points(read_metrics(tmp_path))
    assert not any(b"k" * 40 in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_frozen_wandb_helper_does_not_keep_the_process_alive(tmp_path, wandb):
    script = f"""
import psutil
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.tracking import relay, tracker
relay.CLOSE_SECONDS = 0.5
config = LoggerConfig(log_dir={str(tmp_path)!r}, wandb={{}}, gpu_monitoring={{}}, wandb_enabled=True)
run = tracker.Tracker(config, {{}}, 9)
(helper,) = psutil.Process().children()
helper.suspend()
run.continue_after(0)
run.log(1, {{"train/loss": 1}})
run.close()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "W&B did not get every step" in result.stderr
    assert "Traceback" not in result.stderr
