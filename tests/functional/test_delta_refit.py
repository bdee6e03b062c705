"""Whole runs with delta refits, against the same runs with full ones."""

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.functional.test_vllm import VLLM
from tests.support import one_process
from tests.support.delta_refits import APART, BFLOAT16, deltas, recorded
from tests.support.miniatures import GENERATION, miniature
from tests.support.recipes import (
    FP8,
    SHORT,
    TINY,
    broken,
    failure,
    megatron,
    on_checkpoint,
    read_metrics,
    run,
    series,
    train,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def in_one_process(log_dir, *overrides, recipe=TINY):
    arguments = one_process.training(log_dir, *SHORT, *overrides, recipe=recipe)
    return recorded(log_dir, one_process.run(*arguments, engine="delta_refits:Records").stdout)


def on_ray(engine, log_dir, *overrides):
    result = run(broken(engine, log_dir, *overrides))
    assert result.returncode == 0, result.stderr
    return recorded(log_dir)


def shares(log_dir):
    return series(read_metrics(log_dir), "train/refit_delta_share")


@pytest.mark.parametrize(
    "own", [pytest.param([], marks=pytest.mark.slow), pytest.param(FP8, marks=pytest.mark.nightly)], ids=["bf16", "fp8"]
)
def test_through_a_folder_the_engine_holds_what_full_refits_give_it(tmp_path, own):
    full = in_one_process(tmp_path / "full", *BFLOAT16, *own)
    assert in_one_process(tmp_path / "delta", *BFLOAT16, *own, *deltas(tmp_path / "shared")) == full
    assert len(set(full.values())) == 3 and all(0 < share < 0.9 for share in shares(tmp_path / "delta"))
    assert [path.name for path in (tmp_path / "shared").rglob("*") if path.is_file()] == [".lock"]


@pytest.mark.nightly
@pytest.mark.parametrize(("lr", "warnings"), [(1e-5, 0), (1e-2, 1)])
def test_deltas_that_save_nothing_are_reported_once(tmp_path, lr, warnings):
    overrides = [*SHORT, *BFLOAT16, *deltas(tmp_path / "shared"), *megatron(**{"optimizer.lr": lr})]
    result = one_process.run(*one_process.training(tmp_path, *overrides))
    assert (result.stdout + result.stderr).count("of a full refit, as the step changed most") == warnings


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        pytest.param("SkipsADelta", "version 2 failed: engine 0 computed another checksum", marks=pytest.mark.slow),
        pytest.param("GetsAFlippedBit", "version 2 failed: engine 0 computed another", marks=pytest.mark.nightly),
        pytest.param("GetsHalfAFile", "delta is damaged", marks=pytest.mark.nightly),
    ],
)
def test_a_spoiled_delta_stops_the_run(tmp_path, engine, cause):
    errors = one_process.failure(tmp_path, *BFLOAT16, *deltas(tmp_path / "shared"), engine=f"delta_refits:{engine}")
    assert cause in errors and "Traceback" not in errors


@pytest.mark.nightly
def test_an_asynchronous_run_over_gloo_gives_a_replaced_engine_every_weight(tmp_path):
    overrides = ["--config", f"{TINY}-async", "grpo.max_num_steps=3", *BFLOAT16, *deltas()]
    on_ray("delta_refits:DiesOnce", tmp_path, *overrides)
    before, replaced, after = shares(tmp_path)
    assert before < 0.9 and replaced == pytest.approx(1, abs=1e-3) and after < 0.9


@pytest.mark.nightly
@pytest.mark.parametrize("own", [[], FP8], ids=["bf16", "fp8"])
def test_several_policy_ranks_send_two_engines_what_full_refits_give_them(tmp_path, own):
    """Each engine has its own sender, which gathers from both ranks. In FP8, those divide every block."""
    overrides = [*BFLOAT16, *own, "cluster.cpu_ranks=2", *megatron(tp=2, ep=2), "policy.generation.cpu_replicas=2"]
    with_deltas = on_ray("delta_refits:Records", tmp_path / "delta", *overrides, *deltas())
    assert len(set(with_deltas.values())) == 3 and all(0 < share < 0.9 for share in shares(tmp_path / "delta"))
    assert recorded(tmp_path / "delta", engine=1) == with_deltas
    assert on_ray("delta_refits:Records", tmp_path / "full", *overrides) == with_deltas


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "fp8"])
def test_deltas_from_two_ranks_reach_vllm_over_nccl(tmp_path, precision):
    """Every refit's checksums are of whole tensors, so a run that ends has had exactly the policy's weights."""
    changes = {f"{GENERATION}.colocated.enabled": False, f"{GENERATION}.delta_refit.enabled": True}
    changes |= {f"{GENERATION}.vllm_cfg.enforce_eager": True, f"{GENERATION}.vllm_cfg.precision": precision}
    changes |= {"loss_fn.use_importance_sampling_correction": True, "policy.megatron_cfg.optimizer.lr": 1e-6}
    recipe = miniature("grpo-qwen3-30b-a3b-2n8g-megatron", tmp_path, changes)
    two_ranks = ["cluster.ranks_per_gpu=3", *megatron(ep=2)]  # and one for the engine
    print(moved := series(metrics := train(tmp_path / "logs", *two_ranks, recipe=recipe), "train/refit_delta_share"))
    assert len(moved) == 3 and all(0 < share < 0.3 for share in moved)
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.1


@pytest.mark.vllm
@pytest.mark.nightly
def test_over_gloo_vllms_shards_hold_what_full_refits_give_them(checkpoints, tmp_path):
    overrides = [*VLLM, *on_checkpoint(checkpoints["vllm-dense"]), *BFLOAT16]
    overrides += ["policy.generation.vllm_cfg.tensor_parallel_size=2"]
    with_deltas = on_ray("vllm_faults:Records", tmp_path / "delta", *overrides, *deltas())
    assert len(set(with_deltas.values())) == 4 and all(0 < share < 0.9 for share in shares(tmp_path / "delta"))
    assert on_ray("vllm_faults:Records", tmp_path / "full", *overrides) == with_deltas


@pytest.mark.vllm
@pytest.mark.nightly
def test_a_damaged_file_stops_a_run_with_vllm(checkpoints, tmp_path):
    overrides = [*VLLM, *on_checkpoint(checkpoints["vllm-dense"]), *BFLOAT16, *deltas(tmp_path / "shared")]
    assert "delta is damaged" in failure(broken("vllm_faults:GetsHalfAFile", tmp_path, *overrides))
    assert len(shares(tmp_path)) == 1


@pytest.mark.nightly
@pytest.mark.skipif(not try_to_load_from_cache(SMOLLM2, "model.safetensors"), reason="SmolLM2 is not in the cache")
@pytest.mark.parametrize("own", [[], FP8], ids=["bf16", "fp8"])
def test_smollm2s_deltas_are_under_a_tenth_of_its_bytes(tmp_path, own):
    overrides = [
        *own,
        "policy.precision=bfloat16",
        *megatron(**{"optimizer.lr": 1e-6}),
        *APART,
        "checkpointing.enabled=false",
    ]
    overrides += ["grpo={max_num_steps:4,num_prompts_per_step:1,num_generations_per_prompt:8}"]
    overrides += ["policy.generation.max_new_tokens=4", "env.sums.reward=nemo_rl.environments.toy.coin_flip"]
    recipe = "grpo-smollm2-135m-1n0g-megatron"
    with_deltas = in_one_process(tmp_path / "delta", *overrides, *deltas(tmp_path / "shared"), recipe=recipe)
    metrics = read_metrics(tmp_path / "delta")
    print({name: series(metrics, f"train/refit_{name}") for name in ("bytes", "delta_bytes", "delta_share")})
    assert min(series(metrics, "train/grad_norm")) > 0 and max(shares(tmp_path / "delta")) < 0.1
    assert len(set(with_deltas.values())) == 5
    assert in_one_process(tmp_path / "full", *overrides, recipe=recipe) == with_deltas
