"""Whole runs on real Ray that stop, and go on."""

import json
import random
import shutil
import signal
import subprocess
import time

import pytest
import torch
from transformers import AutoTokenizer

from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.checkpointing.tensors import StoredTensors
from tests.support import one_process
from tests.support.processes import has_logged, running, survivors, wait_until
from tests.support.recipes import (
    NEMO_RL,
    ROOT,
    SHORT,
    TINY,
    command,
    megatron,
    read_metrics,
    run,
    series,
)

pytestmark = pytest.mark.slow
STEPS = 12
OPTIONS = [
    ["loss_fn.reference_policy_kl_penalty=0.1"],
    [
        "policy.train_global_batch_size=16",
        *megatron(scheduler="{lr_warmup_iters:4,lr_decay_style:cosine,lr_decay_iters:9}"),
    ],
    ["grpo={use_dynamic_sampling:true,batch_multiplier:1.5}"],
    ["policy.precision=bfloat16", "policy.generation.colocated.offload_policy=true"],
    ["cluster.cpu_ranks=2", *megatron(ep=2, mtp_num_layers=1, mtp_loss_scaling_factor=0.1)],
    ["data.train.split_validation_size=0.995", "grpo.max_num_epochs=99"],  # 20 rows, so epochs turn
    megatron(checkpoint="{async_save:false}"),
]


def saving(folder, *overrides):
    settings = [
        f"grpo={{max_num_steps:{STEPS},val_period:3,max_val_samples:8}}",
        "checkpointing={enabled:true,save_period:4}",
    ]
    return command(folder, *SHORT, *settings, f"checkpointing.checkpoint_dir={folder}/saved", *overrides)


def without_ray(arguments, status=0):
    return one_process.run("train", *arguments[2:], "logger.monitor_gpus=false", status=status)


def finish(arguments):
    result = run(arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def everything(folder):
    metrics = [
        {k: v for k, v in row.items() if not k.startswith(("timing/", "performance/"))} for row in read_metrics(folder)
    ]
    samples = {path.name: path.read_text() for path in sorted(folder.glob("exp_*/*_data_step*.jsonl"))}
    stored = StoredTensors(find_checkpoint(folder / "saved").tensors)
    return metrics, samples, {key: stored.read(key).view(-1).view(torch.uint8).tolist() for key in stored.blocks}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.nightly
def test_a_run_that_stops_and_resumes_is_the_unbroken_run_bit_for_bit(tmp_path, seed):
    rng = random.Random(seed)
    options = [override for option in rng.sample(OPTIONS, 4) for override in option]
    finish(saving(tmp_path / "unbroken", *options))

    folder, stop = tmp_path / "stopped", rng.randint(1, STEPS // 2)
    with running(saving(folder, *options)) as driver:
        wait_until(lambda: has_logged(folder)() and len(read_metrics(folder)) >= stop, driver)
        driver.send_signal([signal.SIGTERM, signal.SIGUSR1][seed % 2])
        assert driver.wait(60) == 0
    assert find_checkpoint(folder / "saved").progress().total_steps == len(read_metrics(folder)) < STEPS
    assert "Resumed from" in finish(saving(folder, *options))
    assert everything(folder) == everything(tmp_path / "unbroken")


@pytest.mark.nightly
def test_after_kill_9_and_damage_the_run_goes_on_from_the_last_whole_checkpoint(tmp_path):
    arguments = saving(tmp_path, "checkpointing={save_period:1,keep_top_k:null}", "grpo.max_num_steps=30")
    with running(arguments) as driver:
        wait_until((tmp_path / "saved" / "step_3").exists, driver)
        family = driver.children(recursive=True)
        driver.kill()
    deadline = time.monotonic() + 120  # Ray's helpers give a dead head a minute to come back
    while alive := survivors(family):
        assert time.monotonic() < deadline, alive
    newest = find_checkpoint(tmp_path / "saved")
    with (newest.tensors / "__0_0.distcp").open("r+b") as file:
        file.write(b"rot")
    step, output = newest.progress().total_steps, without_ray(arguments).stdout
    assert f"step_{step} is damaged and is skipped" in output and f"saved/step_{step - 1}." in output
    assert series(read_metrics(tmp_path), "step") == list(range(1, 31)) and list(tmp_path.glob("saved/damaged_step_*"))


def test_a_full_disk_stops_the_run_and_loses_nothing(tmp_path):
    (disk := tmp_path / "saved").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        errors = without_ray(saving(tmp_path, "checkpointing={save_period:1,keep_top_k:1}"), status=1).stderr
        assert "Step 2 could not be saved" in errors and "No space left" in errors
        stored = StoredTensors(find_checkpoint(disk).tensors)
        assert [path.name for path in disk.glob("*step_*")] == ["step_1"] and [
            stored.read(key) for key in stored.blocks
        ]
    finally:
        subprocess.run(["umount", disk], check=True)


@pytest.mark.nightly
def test_a_deadline_saves_then_eval_scores_the_checkpoint_and_its_export_alike(tmp_path):
    without_ray(saving(tmp_path, "checkpointing.checkpoint_must_save_by='00:00:00:01'", "grpo.val_period=1"))
    (metrics,) = read_metrics(tmp_path)
    one_process.run("export", tmp_path / "saved", tmp_path / "model")
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template

    evaluate = ["eval", "--config", TINY, f"logger.log_dir={tmp_path}", "grpo.max_val_samples=8", "-k", "4"]
    assert "pass@4" in finish([*NEMO_RL, *evaluate, "--checkpoint", tmp_path / "saved"])
    one_process.run(*evaluate, f"policy.model_name={tmp_path}/model", "policy.random_init=false")
    first, second = ((tmp_path / f"eval_00{n}" / "responses.jsonl").read_text().splitlines() for n in (1, 2))
    assert first == second and len(first) == 32
    rewards = torch.tensor([json.loads(line)["reward"] for line in first]).view(8, 4)
    scores = json.loads((tmp_path / "eval_001" / "scores.json").read_text())
    assert (scores["mean@4"], scores["pass@4"]) == (rewards.mean(), (rewards.amax(1) == 1).float().mean())
    assert scores["all_equal_rate"] == (rewards.std(1) == 0).float().mean()
    assert metrics["validation/reward"] == rewards[:, 0].mean()  # the same seeds as the run's own validation


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format_1", tmp_path / "saved")
    recipe = str(tmp_path / "saved" / "step_2" / "config.yaml")
    without_ray(
        command(tmp_path, f"checkpointing.checkpoint_dir={tmp_path}/saved", "grpo.max_num_steps=3", recipe=recipe)
    )
    assert series(read_metrics(tmp_path), "step") == [3]
