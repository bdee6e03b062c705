"""Whole PPO runs, with either kind of critic."""

import os
import shutil
import signal
from functools import partial

import pytest
import torch

from nemo_rl.checkpointing.store import find_checkpoint, newest_first
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.errors import RunError
from tests.functional.test_vllm import VLLM
from tests.support import mishaps, one_process, recipes
from tests.support.recipes import read_metrics, series

pytestmark = pytest.mark.slow
NIGHTLY = pytest.mark.nightly
SMALL = [
    "ppo={max_num_steps:3,num_prompts_per_step:4,ppo_epochs:2,policy_training_start_step:1}",
    "ppo={val_at_start:false,val_at_end:false}",
    "data.train.max_samples=64",
    "value.train_global_batch_size=2",
    "policy.generation.colocated.offload_policy=true",
    "env.letters.reward=tests.support.mishaps.parity",
]
KINDS = {"own": [], "shared": ["policy.megatron_cfg.peft={enabled:true,target_modules:[o_proj,q_a_proj]}"]}


def train(folder, *overrides, **options):
    saving = f"checkpointing={{enabled:true,checkpoint_dir:'{folder}/saved',save_period:1,keep_top_k:null}}"
    arguments = one_process.training(folder, *SMALL, saving, *overrides, recipe="ppo-glm5.2-tiny-1n0g-megatron")
    return one_process.run(*arguments, **options)


def tensors(folder):
    stored = StoredTensors(folder)
    return {key: stored.read(key).view(-1).view(torch.uint8).numpy().tobytes() for key in stored.blocks}


def outcome(folder):
    last = find_checkpoint(folder / "saved")
    metrics = {k: v for k, v in read_metrics(folder)[-1].items() if not k.startswith(("timing/", "performance/"))}
    return tensors(last.tensors), tensors(last.critic_tensors), metrics


@pytest.fixture(scope="module", params=["own", pytest.param("shared", marks=NIGHTLY)])
def unbroken(request, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp(request.param), *KINDS[request.param])
    return folder, KINDS[request.param]


def test_the_critic_warms_up_alone_and_each_epoch_updates_both(unbroken):
    folder, _ = unbroken
    metrics, saved = read_metrics(folder), newest_first(folder / "saved")[::-1]
    assert [own.progress().optimizer_updates for own in saved] == [0, 2, 4]
    assert [int(StoredTensors(own.critic_tensors).read("optimizer.updates")) for own in saved] == [4, 8, 12]
    assert [norm > 0 for norm in series(metrics, "train/grad_norm")] == [False, True, True]
    assert series(metrics, "train/global_valid_seqs") == [4, 4, 4]
    assert series(metrics, "critic/values_mean")[0] == 0 < series(metrics, "critic/values_mean")[1]
    assert metrics[-1]["train/probs_ratio_max"] > 1 and metrics[-1]["train/advantages/max"] > 0
    assert {f"critic/{name}" for name in ("loss", "explained_var", "vf_clipfrac", "grad_norm")} <= metrics[-1].keys()


def kill_in_step_3():
    mishaps.signal_at(3, "algorithms/ppo.py:PpoUpdater._update_critic", signal.SIGKILL)


def test_a_killed_run_resumes_bit_for_bit(unbroken, tmp_path):
    folder, kind = unbroken
    kind = [*kind, "policy.megatron_cfg.checkpoint.async_save=false"]
    train(tmp_path, *kind, prepare=kill_in_step_3, status=-signal.SIGKILL)
    assert "step_2." in train(tmp_path, *kind).stdout
    assert outcome(tmp_path) == outcome(folder)


@NIGHTLY
@pytest.mark.parametrize(
    ("function", "saved"), [("algorithms/gae.py:estimate", [1]), ("algorithms/ppo.py:PpoUpdater._update_critic", [])]
)
def test_a_failure_saves_policy_and_critic_of_one_step_or_nothing(unbroken, tmp_path, function, saved):
    folder, kind = unbroken
    mishap = partial(mishaps.raise_at, 2, function, 1, RunError, os.devnull)
    train(tmp_path, *kind, "checkpointing.save_period=10", prepare=mishap, status=1)
    assert [own.progress().total_steps for own in newest_first(tmp_path / "saved")] == saved
    for own in newest_first(tmp_path / "saved"):
        expected = find_checkpoint(folder / "saved" / own.folder.name)
        assert tensors(own.tensors) == tensors(expected.tensors)
        assert tensors(own.critic_tensors) == tensors(expected.critic_tensors)


@NIGHTLY
def test_a_branch_from_the_end_of_the_warm_up_has_the_critic_and_its_optimizer(unbroken, tmp_path):
    folder, kind = unbroken
    result = train(tmp_path, *kind, f"checkpointing.resume_from={folder}/saved/step_1")
    assert "optimizer's state is new" not in result.stdout
    assert outcome(tmp_path) == outcome(folder)


@NIGHTLY
def test_another_critic_is_refused_and_a_lost_one_is_damage(unbroken, tmp_path):
    folder, kind = unbroken
    shutil.copytree(folder / "saved", tmp_path / "saved")
    assert "another experiment" in train(tmp_path, *kind, "value_loss_fn.scale=2", status=2).stderr
    other = "value.megatron_cfg.peft={enabled:true,dim:2}"
    assert "It changes the critic" in train(tmp_path, *kind, other, status=2).stderr
    shutil.rmtree(tmp_path / "saved" / "step_3" / "value")
    result = train(tmp_path, *kind)
    assert "step_3 is damaged" in result.stdout + result.stderr
    assert outcome(tmp_path) == outcome(folder)


@NIGHTLY
def test_asynchronous_rollouts_come_from_older_weights(tmp_path):
    generation = "policy.generation={colocated:{enabled:false,offload_policy:null},guard:{max_drift_per_step:1}}"
    train(tmp_path, "ppo.async_ppo.enabled=true", generation)
    assert series(read_metrics(tmp_path), "train/max_trajectory_age") == [0, 1, 1]


@NIGHTLY
@pytest.mark.vllm
def test_with_vllm_the_engine_follows_the_policy_and_never_the_critic(checkpoints, tmp_path):
    keys = [
        *SMALL,
        *(key for key in VLLM if not key.startswith("grpo.")),
        *recipes.on_checkpoint(checkpoints["vllm-dense"]),
    ]
    metrics = recipes.train(
        tmp_path, *keys, recipe="ppo-glm5.2-tiny-1n0g-megatron", script=recipes.ROOT / "examples/run_ppo.py"
    )
    assert [norm > 0 for norm in series(metrics, "train/grad_norm")] == [False, True, True]
    assert min(series(metrics, "critic/grad_norm")) > 0
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001
