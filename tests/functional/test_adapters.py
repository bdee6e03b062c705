"""Whole runs with LoRA, routing replay and FP8-rounded rollouts."""

import json

import pytest

from tests.functional.test_resume import everything
from tests.support.adapters import EVERYTHING
from tests.support.one_process import failure, run, train
from tests.support.recipes import FP8, REPLAY, TINY, lora, megatron, on_checkpoint, series

pytestmark = pytest.mark.slow

LORA = f"{TINY}-lora"


def saving(folder, *overrides, steps=4):
    saved = f"checkpointing={{enabled:true,save_period:2,checkpoint_dir:'{folder}/saved'}}"
    return train(folder, saved, f"grpo.max_num_steps={steps}", *overrides, recipe=LORA)


@pytest.mark.nightly
def test_the_tiny_glm_learns_with_lora(tmp_path):
    stops = "grpo={val_period:5,stop_at_validation_metric:reward,stop_at_validation_threshold:0.8}"
    run("train", "--config", LORA, f"logger.log_dir={tmp_path}", stops)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    reward = series(rows, "validation/reward")
    assert reward[0] < 0.2 and reward[-1] >= 0.8


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"dim": 3}, marks=pytest.mark.nightly),
        {"expert_layout": "shared_outer"},
        {"merged_modules": "[experts.down_proj,q_a_proj]"},
    ],
    ids=str,
)
def test_sampler_and_trainer_agree_as_the_adapter_grows_and_the_base_is_the_reference(tmp_path, settings):
    overrides = [*lora(target_modules=EVERYTHING, **settings), "loss_fn.reference_policy_kl_penalty=0.1"]
    metrics = train(tmp_path, *overrides, "policy.generation.colocated.offload_policy=true", recipe=LORA)
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001
    first, second = series(metrics, "train/kl_penalty")
    assert first < 1e-8 and second > 1e-4


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("IgnoresATarget", "engine 0, on a prompt, does not apply the adapter of mlp.experts.up_proj"),
        ("IgnoresATargetAsItSamples", "engine 0, as it samples, does not apply the adapter of self_attn.o_proj"),
        ("IgnoresTheScale", "does not apply the adapter of"),
        ("KeepsItsOldAdapter", "version 1 failed: engine 0 kept its old adapter tensors"),
        ("SpoilsItsBaseInSleep", "its copy of the frozen base has changed"),
    ],
)
def test_an_engine_that_mistreats_the_adapter_stops_the_run(tmp_path, engine, expected):
    assert expected in failure(tmp_path, recipe=LORA, engine=f"faults:{engine}")


@pytest.mark.parametrize("seed", [42, 1])
@pytest.mark.nightly
def test_fp8s_noise_fails_no_healthy_engine_and_hides_no_broken_one(tmp_path, seed):
    overrides = [*FP8, "policy.precision=bfloat16", f"grpo={{seed:{seed},max_num_steps:1}}"]
    assert len(train(tmp_path, *overrides, recipe=LORA)) == 1
    assert "adapter of mlp.experts.up_proj" in failure(
        tmp_path, *overrides, recipe=LORA, engine="faults:IgnoresATarget"
    )


@pytest.mark.nightly
def test_a_merge_is_refused_when_rounding_loses_the_adapter(tmp_path):
    saving(tmp_path, "policy.precision=bfloat16", *megatron(**{"optimizer.lr": 1e-6}), steps=1)
    assert "rounding to bfloat16" in run("export", tmp_path / "saved", tmp_path / "small", "--merged", status=2).stderr


@pytest.mark.nightly
def test_a_merged_target_gets_past_an_engine_that_cannot_adapt_it(tmp_path):
    metrics = train(tmp_path, *lora(merged_modules="experts.up_proj"), recipe=LORA, engine="faults:IgnoresATarget")
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001


@pytest.mark.nightly
def test_a_resumed_run_is_the_unbroken_one_and_no_other_adapter_or_base_resumes(tmp_path):
    saving(tmp_path / "unbroken", "policy.precision=bfloat16")
    saving(tmp_path, "policy.precision=bfloat16", steps=2)
    saving(tmp_path, "policy.precision=bfloat16")
    assert everything(tmp_path) == everything(tmp_path / "unbroken")
    same = ["policy.precision=bfloat16", f"checkpointing={{enabled:true,checkpoint_dir:'{tmp_path}/saved'}}"]
    for change, expected in [
        (lora(alpha=1), "holds a per_expert adapter with dim 8 and alpha 32"),
        (lora(enabled="false"), "holds a per_expert adapter"),
        (["grpo={seed:1,max_num_steps:5}", "checkpointing.allowed_changes=[grpo,data]"], "for other base weights"),
    ]:
        assert expected in failure(tmp_path, *same, *change, recipe=LORA, status=2)


def test_eval_scores_the_checkpoint_its_peft_export_and_its_merged_export_alike(tmp_path):
    (*_, last) = saving(tmp_path, "grpo={val_at_end:true,max_val_samples:32}", *megatron(**{"optimizer.lr": 1e-2}))
    run("export", tmp_path / "saved", tmp_path / "peft", "--adapter")
    run("export", tmp_path / "saved", tmp_path / "merged", "--merged")

    evaluate = ["eval", f"logger.log_dir={tmp_path}", "grpo.max_val_samples=32", "--config"]
    run(*evaluate, LORA, "--checkpoint", tmp_path / "saved")
    run(*evaluate, LORA, *lora(restore_from=tmp_path / "peft"))
    run(*evaluate, TINY, f"policy.model_name={tmp_path}/merged", "policy.random_init=false")
    assert len({(tmp_path / f"eval_00{n}" / "responses.jsonl").read_text() for n in (1, 2, 3)}) == 1
    assert json.loads((tmp_path / "eval_001" / "scores.json").read_text())["mean@1"] == last["validation/reward"]
    assert "does not fit" in run(*evaluate, TINY, "--checkpoint", tmp_path / "saved", status=2).stderr


def test_fp8_parts_sampler_and_trainer_and_replay_takes_the_routing_out_of_that(tmp_path, checkpoints):
    def errors(name, *overrides):
        base = [*on_checkpoint(checkpoints["glm4.7-flash"]), "env.letters.reward=nemo_rl.environments.toy.coin_flip"]
        base += ["policy.generation.max_new_tokens=8", "grpo.max_num_steps=1"]
        (row,) = train(tmp_path / name, *base, *FP8, *overrides)
        return row["train/token_mult_prob_error"] - 1, row.get("train/router_replay/rerouted_share")

    (plain, no_share), (replayed, share) = errors("plain"), errors("replayed", *REPLAY)
    assert no_share is None and 0.01 < share < 0.3 and 0.01 < replayed < 0.8 * plain
    only_the_last = errors("last", *REPLAY, "policy.generation.vllm_cfg.num_first_layers_in_bf16=3")
    assert 0.001 < only_the_last[0] < replayed / 2 and only_the_last[1] < share / 3
