"""Whole runs that name an earlier run's checkpoint as their model."""

import math
import re
import shlex

import pytest
import torch

from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.checkpointing.tensors import StoredTensors
from tests.functional.test_experiments import contents
from tests.support import one_process
from tests.support.ranks import on_ranks
from tests.support.recipes import ROOT, SHORT, TINY, lora, megatron, read_metrics, series
from tests.support.training import Rank

pytestmark = pytest.mark.slow
NIGHTLY = pytest.mark.nightly
SFT, DPO = (f"{name}-glm5.2-tiny-1n0g-megatron" for name in ("sft", "dpo"))
FEW_ROWS = ["policy.train_global_batch_size=8", "data.train.max_samples=64"]
ADAPTER = lora(dim=2, target_modules="[o_proj]")


def train(folder, recipe, *overrides):
    saving = f"checkpointing={{enabled:true,checkpoint_dir:{folder}/saved}}"
    one_process.run(*one_process.training(folder, saving, *overrides, recipe=recipe))
    return read_metrics(folder)


def weights(folder):
    stored = StoredTensors(find_checkpoint(folder / "saved").tensors)
    return {key: [block.checksum for block in blocks] for key, blocks in stored.blocks.items()}


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    train(folder, SFT, "sft.max_num_steps=2", *FEW_ROWS)
    return folder


def test_three_stages_and_a_checkpoint_trains_as_its_export_does(sft, tmp_path):
    one_process.run("export", sft / "saved", tmp_path / "export")
    before, short = contents(sft), ["dpo.max_num_steps=2", *FEW_ROWS]
    direct = train(tmp_path / "dpo", DPO, f"policy.model_name={sft}/saved", *short)
    exported = [f"policy.model_name={tmp_path}/export", "policy.random_init=false"]
    assert series(direct, "train/loss") == series(train(tmp_path / "other", DPO, *exported, *short), "train/loss")
    assert weights(tmp_path / "dpo") == weights(tmp_path / "other")
    assert contents(sft) == before
    metrics = train(tmp_path / "grpo", TINY, f"policy.model_name={tmp_path}/dpo/saved", *SHORT, "grpo.max_num_steps=1")
    assert len(series(metrics, "train/reward")) == 1


@NIGHTLY
def test_the_manuals_three_commands_each_improve_their_metric(tmp_path):
    page = (ROOT / "docs" / "post-training.md").read_text().replace("\\\n", "")
    commands = [shlex.split(line) for line in re.findall(r"(?m)^nemo-rl (train --config \S+-tiny-.*)", page)]
    for command in commands:
        one_process.run(*(word.replace("results/", f"{tmp_path}/results/") for word in [
            *command, f"checkpointing.checkpoint_dir=results/{command[2]}", f"logger.log_dir={tmp_path}/{command[2]}"
        ]))  # fmt: skip
    sft, dpo, grpo = (read_metrics(tmp_path / command[2]) for command in commands)
    assert series(sft, "validation/val_loss")[-1] < series(sft, "validation/val_loss")[0] / 2
    assert series(dpo, "validation/accuracy")[-1] > 0.9
    assert series(dpo, "validation/loss")[-1] < series(dpo, "validation/loss")[0] - 0.2
    assert series(grpo, "validation/accuracy")[-1] > series(grpo, "validation/accuracy")[0] + 0.1


@NIGHTLY
def test_a_continued_adapter_is_the_reference_model(tmp_path):
    """Against the bare base, DPO would not start at ln 2, nor the KL penalty at 0."""
    train(tmp_path / "sft", SFT, "sft.max_num_steps=2", *FEW_ROWS, *ADAPTER, *megatron(**{"optimizer.lr": 0.03}))
    model = [f"policy.model_name={tmp_path}/sft/saved", *ADAPTER, *megatron(**{"optimizer.lr": 0.01})]
    dpo = series(train(tmp_path / "dpo", DPO, *model, "dpo.max_num_steps=2", *FEW_ROWS), "train/preference_loss")
    assert dpo[0] == pytest.approx(math.log(2), abs=1e-5) and dpo[1] != pytest.approx(math.log(2), abs=1e-5)
    grpo = train(tmp_path / "grpo", TINY, *model, *SHORT, "loss_fn.reference_policy_kl_penalty=0.1")
    first, second = series(grpo, "train/kl_penalty")
    assert first < 1e-9 < 1e-6 < second


@NIGHTLY
def test_a_resumed_run_keeps_its_reference_though_the_earlier_one_trained_on(tmp_path):
    keep = "checkpointing={save_period:1,keep_top_k:null}"
    constant = [*FEW_ROWS, keep]
    train(tmp_path / "sft", SFT, "sft.max_num_steps=1", *constant)
    model = [f"policy.model_name={tmp_path}/sft/saved", *constant]
    train(tmp_path / "unbroken", DPO, *model, "dpo.max_num_steps=2")
    train(tmp_path / "resumed", DPO, *model, "dpo.max_num_steps=1")
    train(tmp_path / "sft", SFT, "sft.max_num_steps=2", *constant)
    train(tmp_path / "resumed", DPO, *model, "dpo.max_num_steps=2")
    assert weights(tmp_path / "resumed") == weights(tmp_path / "unbroken")


@NIGHTLY
def test_a_teacher_eval_and_rehearse_take_a_checkpoint(sft, tmp_path):
    teacher = [
        f"on_policy_distillation.teacher_model_by_agent_name.untrained={sft}/saved",
        "on_policy_distillation.teacher_overrides.untrained.random_init=false",
    ]
    assert train(tmp_path, "distillation-glm5.2-tiny-1n0g-megatron", *teacher, "grpo.max_num_steps=1", *SHORT[3:])
    recipe = ["--config", TINY, f"policy.model_name={sft}/saved", "data.train.max_samples=64"]
    assert "accuracy" in one_process.run("eval", *recipe, f"logger.log_dir={tmp_path}/eval").stdout
    one_process.run("rehearse", *recipe, "cluster.in_process=true")


def starting_weights(device, overrides):
    return Rank(device, overrides).weights()


@NIGHTLY
def test_each_rank_reads_its_own_region(sft):
    stored = StoredTensors(find_checkpoint(sft / "saved").tensors)
    layouts = {"tp": megatron(tp=2), "ep": megatron(ep=2)}
    jobs = {name: (starting_weights, [f"policy.model_name={sft}/saved", *layout]) for name, layout in layouts.items()}
    for ranks in on_ranks(2, jobs).values():
        for name, _, region, values in (piece for pieces in ranks for piece in pieces):
            assert torch.equal(values, stored.read(name)[region]), name
