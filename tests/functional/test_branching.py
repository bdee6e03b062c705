"""Whole runs that start from a step of another."""

import json
import re
import shutil

import pytest
import torch
import yaml

from nemo_rl.checkpointing.checkpoint import FIRST_MOMENT, SECOND_MOMENT
from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.checkpointing.tensors import StoredTensors
from tests.functional.test_experiments import LR, contents, on
from tests.functional.test_finished_work import saved_steps, train
from tests.functional.test_resume import everything
from tests.support import one_process
from tests.support.recipes import ROOT, lora, read_metrics, series

pytestmark = pytest.mark.slow
NIGHTLY = pytest.mark.nightly
EVERY_STEP = "checkpointing={save_period:1,keep_top_k:null}"
ONE_UPDATE = "policy.train_global_batch_size=8"


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Three steps, all saved."""
    folder = tmp_path_factory.mktemp("parent")
    train(folder, EVERY_STEP)
    return folder


def branch(folder, step, *overrides, **options):
    return train(folder, EVERY_STEP, f"checkpointing.resume_from={step}", *overrides, **options)


def tensors(step):
    stored = StoredTensors(find_checkpoint(step).tensors)
    return {key: stored.read(key) for key in stored.blocks}


def assert_continues(folder, parent, after):
    (metrics, samples, weights), (all_metrics, all_samples, their_weights) = everything(folder), everything(parent)
    assert metrics == all_metrics[after:] and weights == their_weights
    assert samples and samples.items() <= all_samples.items()


def test_a_branch_that_changes_nothing_is_the_unbroken_run_and_outlives_its_parent(parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")
    before, folder, step = contents(copy), tmp_path / "branch", copy / "saved/step_1"
    assert "grpo.max_num_steps: 3 -> 2" in branch(folder, step, "grpo.max_num_steps=2").stdout
    assert contents(copy) == before
    shutil.rmtree(copy)
    assert f"Resumed from {folder}/saved/step_2" in branch(folder, step).stdout
    assert_continues(folder, parent, after=1)
    assert saved_steps(folder) == [3, 2]
    for launch in ("exp_001", "exp_002"):
        settings = yaml.safe_load((folder / launch / "config.yaml").read_text())
        assert settings["checkpointing"]["branched_from"] == {"checkpoint": str(step), "step": 1}


@NIGHTLY
def test_so_is_a_branch_of_an_adapter(tmp_path):
    adapter = lora(dim=2, target_modules="[o_proj]")
    train(tmp_path / "parent", EVERY_STEP, *adapter)
    branch(tmp_path / "branch", tmp_path / "parent/saved/step_1", *adapter)
    assert_continues(tmp_path / "branch", tmp_path / "parent", after=1)


def test_a_new_optimizer_takes_adams_first_step_at_the_new_rate(parent, tmp_path):
    """From zero moments, Adam moves a weight by lr * g / (|g| + eps), and m = 0.1 g gives g."""
    start = parent / "saved/step_2"
    changes = "checkpointing.resume_optimizer=false", f"{LR}=0.002", ONE_UPDATE, "grpo.val_at_start=true"
    phases = re.findall(r"(?m)^(\w+ the \w+).*\.\.\.$", branch(tmp_path, start, *changes).stdout)
    assert phases[1:] == [
        *("Starting the engines", "Loading the policy", "Loading the checkpoint"),
        *("Syncing the weights", "Validating the starting"),
    ]
    before, after = tensors(start), tensors(tmp_path / "saved")
    names = [key.removeprefix(FIRST_MOMENT) for key in after if key.startswith(FIRST_MOMENT)]
    for name in names:
        gradient = after[FIRST_MOMENT + name].double() / 0.1
        torch.testing.assert_close(after[SECOND_MOMENT + name].double(), 0.001 * gradient**2, rtol=1e-3, atol=1e-20)
        moved = (before[name] - after[name]).double()
        torch.testing.assert_close(moved, 0.002 * gradient / (gradient.abs() + 1e-8), rtol=1e-3, atol=2e-7)
    assert max((before[name] - after[name]).abs().max() for name in names) > 0.0019

    first, trained = read_metrics(tmp_path)
    assert (first["step"], trained["step"], trained["train/lr"]) == (2, 3, 0.002)
    assert first["validation/reward"] == read_metrics(parent)[1]["validation/reward"]


@NIGHTLY
def test_a_curriculum_starts_its_new_data_in_a_log_folder_that_another_run_has_used(parent, tmp_path):
    (file := tmp_path / "b.jsonl").write_text("\n".join(json.dumps({"input": "b" * n}) for n in range(1, 21)))
    train(tmp_path, *on(file), f"checkpointing.checkpoint_dir={tmp_path}/other")
    assert "first prompt" in branch(tmp_path, parent / "saved", *on(file, steps=4)).stdout
    samples = map(json.loads, (tmp_path / "exp_002/train_data_step4.jsonl").read_text().splitlines())
    assert {sample["prompt"] for sample in samples} == {"b", "bb"} and series(read_metrics(tmp_path), "step") == [4]
    assert (tmp_path / "earlier_001/earlier_metrics.jsonl").exists()


@NIGHTLY
def test_a_branch_that_fails_before_its_first_step_saves_nothing(parent, tmp_path):
    result = branch(
        tmp_path, parent / "saved/step_1", "env.letters.reward=tests.support.rewards.always_raises", status=1
    )
    assert "no reward today" in result.stderr and saved_steps(tmp_path) == []


@pytest.mark.parametrize(
    ("step", "reward", "grad_norm", "tolerance"),
    [
        ("run_format_1/saved/step_2", 0.625, 2.0632315, 1e-5),
        pytest.param("adapters_format_1/run/step_2", 0.4375, 2.77, 0.02, marks=NIGHTLY),
    ],
)
def test_a_branch_of_format_1_takes_the_step_that_its_release_took_next(tmp_path, step, reward, grad_norm, tolerance):
    step = shutil.copytree(ROOT / "tests/fixtures" / step, tmp_path / "parent/step_2")
    folders = f"checkpointing={{resume_from:'{step}',checkpoint_dir:'{tmp_path}/saved'}}"
    others = ["grpo.max_num_steps=3", f"grpo.rollout_dumps.write_dir={tmp_path}/dumps"]
    one_process.run(*one_process.training(tmp_path / "logs", folders, *others, recipe=step / "config.yaml"))
    last = read_metrics(tmp_path / "logs")[-1]
    assert (last["step"], last["train/reward"]) == (3, reward)
    assert last["train/grad_norm"] == pytest.approx(grad_norm, rel=tolerance)


def test_export_takes_the_best_step(parent, tmp_path):
    run = shutil.copytree(parent / "saved", tmp_path / "run")
    info = json.loads((run / "step_2/training_info.json").read_text())
    (run / "step_2/training_info.json").write_text(json.dumps(info | {"metrics": {"validation/accuracy": 2}}))
    assert f"Exported {run}/step_2" in one_process.run("export", run, tmp_path / "model", "--best").stdout
