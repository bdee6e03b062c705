import logging

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nemo_rl.errors import UserError
from nemo_rl.tracking.tracker import Tracker, claim_folder
from tests.support.groups import sample
from tests.support.recipes import megatron, read_metrics, tiny

STEP = {"train/reward": 0.5, "train/grad_norm": float("nan"), "timing/train/total_step_time": 30.0}


def track(folder, *overrides, steps=(1, 2)):
    config = tiny(f"logger.log_dir={folder}", *overrides)
    tracker = Tracker(config.logger, config.settings(), last_step=5)
    tracker.continue_after(steps[0] - 1)
    for step in steps:
        tracker.log(step, STEP)
        tracker.keep_samples("train", step, [sample(prompt="\x1b[2J?", response="\x9b31m\r\u202e")])
    tracker.close()
    return tracker.folder


def test_metrics_are_strict_json_and_the_console_shows_progress(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    track(tmp_path)
    assert read_metrics(tmp_path)[1] == STEP | {"step": 2, "train/grad_norm": None, "format_version": 1}
    assert "step 1/5 | reward 0.500" in caplog.text and "0:02:00 left" in caplog.text
    assert r"  '\x1b[2J?' -> '\x9b31m\r\u202e' (reward 1)" in caplog.messages


def test_a_second_run_keeps_the_first_ones_metrics(tmp_path):
    track(tmp_path)
    earlier = (tmp_path / "metrics.jsonl").read_text()
    folder = track(tmp_path, steps=(1,))
    assert folder.name == "exp_002" and (folder / "earlier_metrics.jsonl").read_text() == earlier
    assert len(read_metrics(tmp_path)) == 1


def test_tensorboard_and_wandb_get_the_metrics_and_no_file_gets_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    secret = megatron(env_vars="{HF_TOKEN:hunter2}")
    folder = track(tmp_path, "logger.tensorboard_enabled=true", "logger.wandb_enabled=true", *secret)
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/reward")
    assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 0.5)]
    assert b"train/reward" in next(folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_log_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot be written"), claim_folder(tmp_path / "file" / "logs", "key"):
        pass


def test_a_resumed_run_has_no_step_twice_even_after_a_line_was_cut_short(tmp_path):
    track(tmp_path, steps=(1, 2, 3))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "train/rew')
    for steps in ((4, 5), (3, 4)):
        track(tmp_path, steps=steps)
        assert [row["step"] for row in read_metrics(tmp_path)] == list(range(1, steps[-1] + 1))
