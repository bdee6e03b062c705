"""Whole runs on real Ray."""

import gzip
import json
import subprocess
import sys
from functools import partial

import pytest

from tests.support import one_process
from tests.support.distillation import DISTILLING, TEACHERS
from tests.support.recipes import ROOT, SHORT, TINY, command, megatron, read_metrics, run, series, train

slow = pytest.mark.slow
# Several updates a step, a reference model, dynamic sampling, shaping, a nucleus and a warm-up, in small buckets.
ALL_AT_ONCE = [
    *SHORT,
    "grpo={max_num_steps:3,val_at_end:true,max_val_samples:16,use_dynamic_sampling:true,batch_multiplier:1.5}",
    "grpo.seq_logprob_error_threshold=2",
    "grpo.reward_shaping={enabled:true,stop_properly_penalty_coef:0.5}",
    "loss_fn={reference_policy_kl_penalty:0.1,use_importance_sampling_correction:true}",
    "policy.train_global_batch_size=16",
    "policy.generation={temperature:0.9,top_p:0.98,refit_bucket_mb:0.1}",
    *megatron(scheduler="{lr_warmup_iters:2,lr_warmup_init:1e-4}", optimizer="{adam_eps:1e-4}"),
]
METRICS = """
reward filtered_reward token_mult_prob_error gen_kl_error policy_kl_error js_divergence_error approx_entropy loss lr wd
sampling_importance_ratio is_oob_ratio kl_penalty probs_ratio probs_ratio_min probs_ratio_max probs_ratio_clamped
probs_ratio_clamped_min probs_ratio_clamped_max grad_norm advantages/mean advantages/min advantages/max
num_valid_samples global_valid_toks global_valid_seqs total_num_tokens mean_prompt_length mean_gen_tokens_per_sample
mean_total_tokens_per_sample mean_env_tokens_per_sample truncation_rate natural_termination_rate avg_turns_per_sample
reward/starts
"""
TIMINGS = """
total_step_time generation prepare_for_generation/total prepare_for_generation/transfer_and_update_weights
reward_calculation data_processing logprob_inference_prep policy_and_reference_logprobs advantage_calculation
training_prep policy_training checkpointing valid_tokens_per_sec_per_gpu
"""


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one-rank"), *ALL_AT_ONCE)


@pytest.mark.slow
def test_a_step_has_nemo_rls_metrics(one_rank):
    names = {f"train/{name}" for name in METRICS.split()} | {f"timing/train/{name}" for name in TIMINGS.split()}
    names |= {f"validation/{name}" for name in ("accuracy", "avg_length", "pass_k")}
    names |= {f"performance/{phase}tokens_per_sec_per_gpu" for phase in ("", "generation_", "policy_training_")}
    assert series(one_rank, "step") == [1, 2, 3] and names - one_rank[-1].keys() == set()


@pytest.mark.slow
def test_one_process_gives_the_metrics_of_ray(one_rank, tmp_path):
    for ours, expected in zip(one_process.train(tmp_path, *ALL_AT_ONCE), one_rank, strict=True):
        results = {name: value for name, value in expected.items() if name.startswith(("train/", "validation/"))}
        results.pop("train/differing_tokens", None)  # it counts differences in the last bit
        assert {name: ours[name] for name in results} == pytest.approx(results, rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_the_metrics_show_the_recipe_at_work(one_rank):
    assert series(one_rank, "train/lr") == pytest.approx([1e-4, 2e-4, 3e-4])
    assert series(one_rank, "train/num_valid_samples") == [32] * 3
    assert max(series(one_rank, "train/token_mult_prob_error")) < 1.001
    assert min(series(one_rank, "train/probs_ratio_max")) > 1.001  # the second update is off-policy
    assert 0 < one_rank[0]["train/kl_penalty"] < one_rank[-1]["train/kl_penalty"]


@pytest.mark.nightly
@pytest.mark.parametrize(
    "layout",
    [
        ["cluster.cpu_ranks=2", "policy.generation.colocated.enabled=false", "policy.generation.cpu_replicas=2"],
        ["cluster.cpu_ranks=4", *megatron(tp=2, pp=2, ep=2)],
    ],
    ids=["dp2, with two engines of their own", "tp2 pp2 ep2"],
)
def test_the_whole_loop_matches_one_rank(one_rank, tmp_path, layout):
    for ours, expected in zip(train(tmp_path, *ALL_AT_ONCE, *layout), one_rank, strict=True):
        results = {name: value for name, value in expected.items() if name.startswith(("train/", "validation/"))}
        results.pop("train/differing_tokens", None)  # it counts differences in the last bit
        assert {name: ours[name] for name in results} == pytest.approx(results, rel=1e-3, abs=1e-5)


@slow
@pytest.mark.nightly
def test_a_users_file_and_reward_in_bfloat16_until_the_epochs_end(tmp_path):
    (tmp_path / "rows.csv").write_text("letters;bonus\n" + "".join(f"{'ab' * n};{n}\n" for n in (1, 9, 10, 11, 12, 99)))
    (tmp_path / "mine.py").write_text(
        "async def pay(a, cut):\n    return float(a.row['bonus']) * cut + len(a.response)\n"
    )
    overrides = [
        "data.train={dataset_name:ResponseDataset,data_path:rows.csv,input_key:letters,split_validation_size:0}",
        "env.letters={reward:mine.pay,options:{cut:10}}",
        "grpo={max_num_steps:99,max_num_epochs:2,overlong_filtering:true}",
        "policy.generation.stop_token_ids=[0,1,2]",
        "policy.precision=bfloat16",
    ]
    result = run(command("logs", *SHORT, *overrides), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    metrics = read_metrics(tmp_path / "logs")
    assert series(metrics, "step") == [1, 2, 3] and sum(series(metrics, "train/dropped_prompts")) == 2
    assert all(0 < row["train/num_valid_samples"] < 32 and row["train/grad_norm"] > 0 for row in metrics)
    samples = [json.loads(line) for line in (tmp_path / "logs/exp_001/train_data_step3.jsonl").read_text().splitlines()]
    assert len(samples) == 16 and all(own["reward"] == len(own["prompt"]) * 5 + len(own["response"]) for own in samples)


@pytest.mark.parametrize("by_token", [True, False])
def test_skipping_samples_without_an_advantage_changes_no_update(tmp_path, by_token):
    """A term that is too small to matter makes every sample needed."""
    base = ["grpo={num_prompts_per_step:16,num_generations_per_prompt:3}", f"loss_fn.token_level_loss={by_token}"]
    skipping = one_process.train(tmp_path / "a", *base)
    whole = one_process.train(tmp_path / "b", *base, "loss_fn.positive_example_nll_weight=1e-30")
    assert min(series(skipping, "train/num_skipped_samples")) > 0 == max(series(whole, "train/num_skipped_samples"))
    for name in ("loss", "grad_norm", "reward", "global_valid_toks", "probs_ratio", "token_mult_prob_error"):
        assert series(skipping, f"train/{name}") == pytest.approx(series(whole, f"train/{name}"), rel=1e-4, abs=1e-7)


def test_each_named_step_leaves_a_trace_of_its_update_and_of_no_other(tmp_path):
    metrics = one_process.train(tmp_path, "logger.trace_steps=[1,3]", "grpo.max_num_steps=3")
    traces = sorted(tmp_path.glob("exp_001/trace_step*/*"))
    assert [trace.parent.name for trace in traces] == ["trace_step1", "trace_step3"]
    updates = []
    for trace, row in zip(traces, metrics[::2], strict=True):
        events = [e for e in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"] if e.get("cat") == "cpu_op"]
        names = [event["name"] for event in events]
        assert "aten::_grouped_mm" in names and "GroupedMmBackward0" in names
        seconds = (max(event["ts"] for event in events) - min(event["ts"] for event in events)) / 1e6
        assert seconds <= row["timing/train/total_step_time"]
        updates.append(names.count("aten::_fused_adamw_"))
    assert updates[0] == updates[1] > 0


def test_a_step_with_everything_masked_has_zero_loss_and_a_warning(tmp_path):
    masked = ["grpo.overlong_filtering=true", "policy.generation.stop_token_ids=[]"]
    result = one_process.run(*one_process.training(tmp_path, *SHORT, *masked))
    assert "Step 1 changes no weight" in result.stdout and series(read_metrics(tmp_path), "train/loss") == [0, 0]


def until(reward):
    return f"grpo={{val_period:5,stop_at_validation_metric:reward,stop_at_validation_threshold:{reward}}}"


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """The metrics of a run that learns, and its checkpoints."""
    folder = tmp_path_factory.mktemp("learned")
    saving = ["checkpointing={enabled:true,save_period:100}", f"checkpointing.checkpoint_dir={folder / 'saved'}"]
    one_process.run(*one_process.training(folder / "logs", until(0.85), *saving))
    return read_metrics(folder / "logs"), folder / "saved"


@slow
def test_the_tiny_glm_learns_and_a_validation_threshold_ends_the_run(learned):
    metrics, _ = learned
    reward = series(metrics, "validation/reward")
    assert reward[0] < 0.2 and reward[-2] < 0.85 <= reward[-1]
    assert min(series(metrics, "train/mean_prompt_length")) > 16


@slow
@pytest.mark.nightly
def test_a_fresh_student_comes_within_a_tenth_of_a_teacher_that_grpo_trained(learned, tmp_path):
    goal = series(learned[0], "validation/reward")[-1] - 0.1
    one_process.run("export", learned[1], tmp_path / "teacher")
    taught = f"+{TEACHERS}.letters={tmp_path / 'teacher'}"
    one_process.run(*one_process.training(tmp_path / "logs", taught, until(goal), recipe=DISTILLING))
    metrics = read_metrics(tmp_path / "logs")
    reward = series(metrics, "validation/reward")
    assert reward[0] < 0.2 and reward[-1] >= goal and set(series(metrics, "train/advantages/max")) == {0}


@slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.nightly)])
def test_an_installed_package_runs_outside_the_checkout(tmp_path, source):
    """The dependencies are this environment's; the package and its recipes are the installed ones."""
    package = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run(["uv", "build", "-q", "--out-dir", tmp_path, ROOT], check=True)
        package = next(tmp_path.glob("*.whl"))
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, tmp_path / "env"], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "--no-deps", "--python", tmp_path / "env", package], check=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    result = run([tmp_path / "env/bin/nemo-rl", "train", "--config", TINY, *SHORT], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert series(read_metrics(tmp_path / "logs" / TINY), "step") == [1, 2]


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_in_deterministic_mode_two_runs_agree_bit_for_bit(tmp_path, gpus):
    on_gpu = ["cluster.gpus_per_node=1", "policy.precision=bfloat16"] * gpus
    overrides = [*SHORT, *on_gpu, *megatron(deterministic_mode="true")]
    start = train if gpus else partial(one_process.train, engine="faults:NeedsDeterminism")
    first, second = (start(tmp_path / name, *overrides) for name in "ab")
    for name in ("train/reward", "train/gen_kl_error", "train/grad_norm"):
        assert series(first, name) == series(second, name) and all(series(first, name))
