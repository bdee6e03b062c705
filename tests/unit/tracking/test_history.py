import gzip
import json
import math
import os
from datetime import UTC, datetime

import pytest

from nemo_rl.errors import UserError
from nemo_rl.tracking import history
from nemo_rl.tracking.digest import read_digest
from nemo_rl.tracking.history import Check, Run
from nemo_rl.tracking.tracker import Tracker
from tests.support.groups import sample
from tests.support.history import read_history
from tests.support.recipes import tiny

RUN = Run(recipe="../a <b>", suite="nightly", started=datetime(2026, 3, 1, 2, tzinfo=UTC), status="passed")


def record(folder, run, log_dir):
    return history.write(folder, history.entry_of(run, log_dir))


def train(folder, steps, *overrides, question="q"):
    config = tiny(f"logger.log_dir={folder}", *overrides)
    tracker = Tracker(config.logger, config.settings(), steps[-1])
    tracker.continue_after(steps[0] - 1)
    for step in steps:
        loss = math.nan if step == 3 else 0
        tracker.log(step, {"train/reward": step, "train/loss": loss, "timing/train/total_step_time": 1})
        tracker.keep_samples("train", step, [sample(reward, prompt=question) for reward in (0.5, 0.0, 1.0, 0.5)])
    tracker.close()
    return folder


def test_a_run_comes_back_with_its_series_and_the_samples_of_its_last_launch(tmp_path):
    train(tmp_path / "logs", (1, 2, 3, 4, 5))
    train(tmp_path / "logs", (3, 4), question="again")
    run = RUN.model_copy(update={"checks": [Check(expression="x < 1", value=math.nan, passed=False)]})
    path = record(tmp_path / "history", run, tmp_path / "logs")
    (entry,) = read_history(tmp_path / "history")
    assert path.parent.parent == tmp_path / "history" and entry.run.recipe == RUN.recipe
    assert entry.run.checks[0].value == "nan" and entry.digest.series["train/loss"].values == [0, 0, None, 0]
    assert entry.digest.series["timing/train/total_step_time"].steps == [1, 2, 3, 4]
    assert [(own.step, own.responses[0].prompt) for own in entry.digest.samples] == [
        *((1, "q"), (2, "q"), (3, "again"), (4, "again"))
    ]
    assert [response.reward for response in entry.digest.samples[0].responses] == [1, 0]


def test_a_second_line_of_the_last_step_adds_to_the_first(tmp_path):
    tracker = Tracker(tiny(f"logger.log_dir={train(tmp_path, (1, 2))}").logger, {}, last_step=2)
    tracker.continue_after(2)
    tracker.log(2, {"validation/accuracy": 0.5, "validation/avg_length": 3})
    tracker.keep_samples("val", 2, [sample()])
    digest = read_digest(tmp_path)
    assert digest.series["train/reward"].values == [1, 2] and digest.series["validation/accuracy"].steps == [2]
    assert [(own.kind, own.step) for own in digest.samples] == [("train", 1), ("train", 2), ("val", 2)]


def test_a_long_run_is_bounded(tmp_path):
    digest = read_digest(train(tmp_path, range(1, 401), question="a" + "?" * 5000 + "z"))
    assert digest.series["train/reward"].values == [step - 0.5 for step in range(2, 401, 2)]
    assert [own.step for own in digest.samples] == [1, 81, 161, 240, 320, 400]
    prompt = digest.samples[0].responses[0].prompt
    assert len(prompt) < 2100 and prompt[0] + prompt[-1] == "az" and "3,002 characters left out" in prompt


def test_the_hash_follows_the_recipe_and_not_its_folders(tmp_path):
    def hashed(name, *overrides):
        return history.entry_of(RUN, train(tmp_path / name, (1,), *overrides)).run.config_hash

    assert hashed("a") == hashed("b", "checkpointing.checkpoint_dir=b") != hashed("c", "grpo.seed=7")


def test_collecting_again_replaces_and_a_crash_leaves_the_earlier_record(tmp_path, monkeypatch):
    record(tmp_path, RUN.model_copy(update={"status": "unfinished"}), tmp_path / "never started")
    record(tmp_path, RUN, tmp_path / "never started")

    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(UserError, match="No space left"):
        record(tmp_path, RUN.model_copy(update={"status": "failed"}), tmp_path / "never started")
    assert [entry.run.status for entry in read_history(tmp_path)] == ["passed"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda packed: packed[:-9], "cannot be read"),
        (lambda packed: gzip.compress(gzip.decompress(packed).replace(b"passed", b"fine")), "run.status"),
        (lambda _: gzip.compress(b'{"format_version": 2, "runs": []}'), "has format 2"),
        (lambda packed: gzip.compress(gzip.decompress(packed).replace(b'version":1', b'version":2')), "has format 2"),
    ],
)
def test_a_bad_record_is_named(tmp_path, damage, message):
    path = record(tmp_path, RUN, tmp_path / "never started")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"(?s){path.name}.*{message}"):
        list(read_history(tmp_path))


def test_a_line_cut_short_is_left_out_and_a_damaged_one_is_named(tmp_path):
    path, row = tmp_path / "metrics.jsonl", json.dumps({"step": 1, "train/reward": 1, "format_version": 1}) + "\n"
    path.write_text(row + '{"step": 2, "train/rew')
    assert read_digest(tmp_path).series["train/reward"].steps == [1]
    path.write_text(row + '{"step": 2, "train/reward": "high"}\n')
    with pytest.raises(UserError, match=r"(?s)metrics\.jsonl:2: .*train/reward"):
        read_digest(tmp_path)
