"""Whole SFT, DPO and reward-model runs."""

import json
import math
import os
import signal

import numpy as np
import pytest
import torch

from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.tracking.tracker import Tracker
from tests.support import one_process
from tests.support.models import load_reference
from tests.support.processes import running, wait_until
from tests.support.recipes import ROOT, command, lora, megatron, on_checkpoint, read_metrics, run, series


def arguments(algorithm, folder, *overrides, steps=6):
    short = [f"{algorithm}={{max_num_steps:{steps},val_period:2,val_batches:1}}", "policy.train_global_batch_size=8"]
    saving = [f"checkpointing.checkpoint_dir={folder}/saved", "checkpointing.save_period=2"]
    return one_process.training(folder, *short, *saving, *overrides, recipe=f"{algorithm}-glm5.2-tiny-1n0g-megatron")


def everything(folder):
    metrics = [
        {k: v for k, v in row.items() if k.startswith(("step", "train/", "validation/"))}
        for row in read_metrics(folder)
    ]
    stored = StoredTensors(find_checkpoint(folder / "saved").tensors)
    return metrics, {key: stored.read(key).view(-1).view(torch.uint8).tolist() for key in stored.blocks}


def die_at_step_4():
    """Its checkpoint is written by then, and its validation is lost."""
    log = Tracker.log
    Tracker.log = lambda self, step, row: os.kill(os.getpid(), signal.SIGKILL) if step == 4 else log(self, step, row)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "adapter"),
    [
        ("sft", False),
        ("dpo", False),
        ("rm", True),
        *(pytest.param(*case, marks=pytest.mark.nightly) for case in [("sft", True), ("dpo", True), ("rm", False)]),
    ],
)
def test_a_killed_run_resumes_bit_for_bit(tmp_path, algorithm, adapter):
    keys = [*megatron(checkpoint="{async_save:false}"), *lora() * adapter]
    keys += ["data.train.split_validation_size=0.995", f"{algorithm}.max_num_epochs=9"]  # 20 rows, so epochs turn
    one_process.run(*arguments(algorithm, tmp_path / "unbroken", *keys))
    again = arguments(algorithm, tmp_path / "killed", *keys)
    one_process.run(*again, prepare=die_at_step_4, status=-signal.SIGKILL)
    assert "saved/step_4." in one_process.run(*again).stdout
    assert everything(tmp_path / "killed") == everything(tmp_path / "unbroken")
    assert "Nothing to do" in one_process.run(*again).stdout
    if algorithm == "dpo":
        preference = series(read_metrics(tmp_path / "killed"), "train/preference_loss")
        assert preference[0] == pytest.approx(math.log(2), abs=1e-5) and preference[-1] < 0.69


@pytest.mark.slow
@pytest.mark.nightly
def test_dpo_keeps_its_starting_weights_as_the_reference_when_a_run_is_extended_or_its_scores_are_lost(tmp_path):
    one_process.run(*arguments("dpo", tmp_path / "unbroken"))
    one_process.run(*arguments("dpo", folder := tmp_path / "extended", steps=2))
    (scores,) = folder.glob("saved/reference_logprobs_*")
    with scores.open("ab") as file:
        file.write(b"half")
    one_process.run(*arguments("dpo", folder, steps=4))
    scores.unlink()
    one_process.run(*arguments("dpo", folder))
    assert everything(folder) == everything(tmp_path / "unbroken")
    errors = one_process.run(*arguments("dpo", folder, "dpo.reference_policy_kl_penalty=1", steps=8), status=2).stderr
    assert "another experiment" in errors
    _, *as_sft = arguments("sft", folder)
    assert "is of a DPO run" in one_process.run("train", *as_sft, status=2).stderr
    assert "is of a DPO run" in one_process.run("check", *as_sft, status=2).stdout


def test_sft_reports_transformers_loss_by_data_set_and_counts_what_is_too_long(tmp_path, checkpoints):
    rows = {"a": [("ab", "cd"), ("abcdef", "g")], "b": [("x", "yzyzyz"), ("x" * 60, "y")]}
    rows["train"] = [(str(n) * (60 if n == 4 else 3), "z") for n in range(10)]
    for name, pairs in rows.items():
        lines = [json.dumps({"prompt": prompt, "completion": completion}) for prompt, completion in pairs]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    data = f"data={{train:{{_override_:true,data_path:{tmp_path}/train.jsonl}},shuffle:false}}"
    validation = f"data.validation=[{{data_path:{tmp_path}/a.jsonl}},{{data_path:{tmp_path}/b.jsonl}}]"
    schedule = megatron(scheduler="{lr_decay_style:linear,lr_decay_iters:null}", **{"optimizer.min_lr": 0})
    keys = [
        *on_checkpoint(checkpoints["llama"]),
        data,
        validation,
        *schedule,
        "policy.tokenizer.chat_template=passthrough",
    ]
    output = one_process.run(*arguments("sft", tmp_path, *keys, steps=-1)).stdout
    assert "train.jsonl:5" in output and "b.jsonl:2" in output

    metrics = read_metrics(tmp_path)
    assert series(metrics, "train/num_valid_samples") == [8, 1] and series(metrics, "train/dropped_rows") == [1, 0]
    assert series(metrics, "train/lr") == pytest.approx([3e-4, 1.5e-4])
    model, tokenizer = load_reference(checkpoints["llama"]), Tokenizer(TokenizerConfig(name="bytes"), None).hf

    def losses(prompt, completion):
        ids = torch.tensor([*tokenizer.encode(prompt + completion), tokenizer.eos_token_id])
        return torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[
            -len(completion) - 1 :
        ].tolist()

    a, b = losses(*rows["a"][0]) + losses(*rows["a"][1]), losses(*rows["b"][0])
    expected = {
        "val_loss": np.mean(a + b),
        "dataset/a/val_loss": np.mean(a),
        "dataset/b/val_loss": np.mean(b),
        "dropped_rows": 1,
    }
    assert {name: metrics[0][f"validation/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["eval", "score"])
def test_a_command_that_needs_engines_or_rewards_says_so(name):
    errors = one_process.run(name, "--config", "sft-glm5.2-tiny-1n0g-megatron", status=2).stderr
    assert "no engines and no rewards" in errors


def test_check_shows_the_trained_tokens_and_names_a_malformed_row(tmp_path):
    chat = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cd"}]
    (file := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n")
    check = ["check", "--config", "sft-glm5.2-tiny-1n0g-megatron", f"data.train={{_override_:true,data_path:{file}}}"]
    assert "There is no validation data" in one_process.run(*check, status=2).stdout
    check += ["sft.val_at_start=false", "sft.val_at_end=false"]
    assert "ab=⟦cd<eos>⟧" in one_process.run(*check).stdout
    file.write_text(file.read_text() + json.dumps({"messages": [{"role": "user"}, 7]}) + "\n")
    assert "chats.jsonl:2" in one_process.run(*check, status=2).stdout


@pytest.mark.nightly
def test_on_ray_two_ranks_stop_at_a_signal_and_resume_to_the_unbroken_run(tmp_path):
    def on_ray(folder):
        _, _, recipe, *keys = arguments("dpo", folder, "cluster.cpu_ranks=2", *megatron(ep=2), steps=30)
        return command(folder, *keys, recipe=recipe, script=ROOT / "examples/run_dpo.py")

    assert run(on_ray(tmp_path / "unbroken")).returncode == 0
    with running(on_ray(folder := tmp_path / "stopped")) as driver:
        wait_until((folder / "saved/step_2").exists, driver)
        driver.send_signal(signal.SIGTERM)
        assert driver.wait(120) == 0
    assert "Resumed from" in run(on_ray(folder)).stdout
    assert everything(folder) == everything(tmp_path / "unbroken")
