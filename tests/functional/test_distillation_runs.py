"""Whole runs with teachers. test_training.py has the one that learns."""

import pytest

from tests.support import one_process
from tests.support.distillation import DISTILLING, TEACHERS, distillation, layout_of, taught_by
from tests.support.recipes import NEMO_RL, REPLAY, ROOT, command, failure, lora, on_checkpoint, run, series

pytestmark = pytest.mark.slow


def results(metrics):
    return [{name: value for name, value in row.items() if name.startswith("train/")} for row in metrics]


def test_each_environment_has_its_teacher_beside_a_reward_and_the_run_resumes_exactly(checkpoints, tmp_path):
    student = checkpoints["glm5.2"]
    recipe = [*on_checkpoint(student), *taught_by(student, checkpoints["qwen2"]), *REPLAY]
    recipe += [*distillation(kl_over="top_k"), "grpo.num_generations_per_prompt=4", "grpo.num_prompts_per_step=6"]
    recipe += ["policy.max_total_sequence_length=64", "policy.generation.colocated.offload_policy=true"]
    saving = [
        "checkpointing={enabled:true,save_period:1,keep_top_k:null}",
        f"checkpointing.checkpoint_dir={tmp_path}/saved",
    ]
    first, second = unbroken = one_process.train(tmp_path / "logs", *recipe, *saving)
    assert abs(first["train/env/letters/teacher_kl"]) < 1e-5 < second["train/env/letters/teacher_kl"]  # its own start
    assert first["train/env/more/teacher_kl"] > first["train/teacher_kl"] > 0.01 and first["train/advantages/max"] > 0
    (tmp_path / "saved/step_2").rename(tmp_path / "aside")
    assert results(one_process.train(tmp_path / "logs", *recipe, *saving)) == results(unbroken)
    assert (tmp_path / "logs/exp_002/train_data_step2.jsonl").exists()
    assert not (tmp_path / "logs/exp_002/train_data_step1.jsonl").exists()


def test_alone_the_reward_moves_nothing_and_advantage_bounds_hold_the_teachers(tmp_path):
    recipe = distillation(kl_over="sampled_token", kl_type="reverse", kl_weight=1e6)
    recipe += ["grpo={advantage_clip_low:-1e-9,advantage_clip_high:1e-9,max_num_steps:1}"]
    (row,) = one_process.train(tmp_path, *recipe, recipe=DISTILLING)
    assert row["train/teacher_kl"] > 0.01 and 0 < row["train/grad_norm"] < 1e-6
    assert row["train/reward"] > 0 == row["train/advantages/max"] == row["train/num_skipped_samples"]


def test_another_tokenizer_is_refused_before_a_worker_starts(tmp_path):
    error = one_process.failure(tmp_path, *layout_of("untrained", tokenizer_name="bytes"), recipe=DISTILLING, status=2)
    assert f"{TEACHERS}.untrained" in error and "tokenizer differs" in error and not list(tmp_path.glob("exp_*"))


def test_run_distillation_refuses_a_recipe_without_a_teacher(tmp_path):
    assert "has no teacher" in failure(command(tmp_path, script=ROOT / "examples/run_distillation.py"), status=2)


@pytest.mark.nightly
def test_a_rehearsal_on_ray_has_the_teacher_in_a_layout_of_its_own():
    overrides = ["cluster.cpu_ranks=2", *layout_of("untrained", tp=2, ep=2)]
    result = run([*NEMO_RL, "rehearse", "--config", DISTILLING, *overrides])
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Training at DP 2" in result.stdout and "over vocabulary, from teachers at TP 2 x EP 2" in result.stdout


@pytest.mark.nightly
def test_an_adapter_learns_the_same_from_asynchronous_rollouts_and_from_their_dumps(tmp_path):
    """The KL over the vocabulary has no ratio, so nothing asks for an importance correction."""
    recipe = [*lora(), "grpo.async_grpo.enabled=true", "policy.generation.colocated.enabled=false"]
    dumps = f"grpo.rollout_dumps.{{}}_dir={tmp_path / 'dumps'}"
    live, again = (
        one_process.train(tmp_path / use, *recipe, dumps.format(use), recipe=DISTILLING) for use in ("write", "read")
    )
    assert live[1]["train/max_trajectory_age"] == 1 and min(series(live, "train/grad_norm")) > 0
    for name in ("train/teacher_kl", "train/grad_norm"):
        assert series(again, name) == series(live, name)
