"""Whole runs with real vLLM on the CPU; see docs/generation.md."""

import re
import shutil

import numpy as np
import pytest

from nemo_rl.models.model import read_model
from nemo_rl.planning.refit_sizes import received_bytes
from nemo_rl.records.dump import read_dump
from tests.support.models import as_token_pairs
from tests.support.processes import has_logged, running, survivors, wait_until
from tests.support.recipes import (
    FP8,
    HUNG_AFTER_S,
    REPLAY,
    SHORT,
    TINY,
    broken,
    command,
    failure,
    lora,
    megatron,
    on_checkpoint,
    read_metrics,
    run,
    series,
    tiny,
    train,
)

pytestmark = pytest.mark.vllm
VLLM = [
    "policy.generation={backend:vllm,max_new_tokens:6,refit_bucket_mb:1,vllm_cfg:{enforce_eager:true}}",
    "+policy.generation.vllm_kwargs={max_num_seqs:32,kv_cache_memory_bytes:100000000}",
    "+policy.generation.vllm_cfg.env_vars.TORCHDYNAMO_DISABLE='1'",  # or each worker compiles its sampler
    "policy.max_total_sequence_length=200",
    "env.letters.reward=nemo_rl.environments.toy.coin_flip",
    "grpo.max_num_steps=3",
    *megatron(optimizer="{lr:1e-3}"),
]


def test_parallel_experts_stay_exact_after_each_refit_until_vllms_process_dies(checkpoints, tmp_path):
    overrides = [*SHORT, *VLLM, *on_checkpoint(checkpoints["vllm-moe"]), "grpo.max_num_steps=999"]
    overrides += ["cluster.max_engine_restarts=0"]
    overrides += [
        "policy.generation={temperature:0.8,top_k:50,vllm_cfg:{tensor_parallel_size:2,expert_parallel_size:2}}"
    ]
    with running(command(tmp_path, *overrides, "cluster.cpu_ranks=2", *megatron(pp=2, first=1))) as driver:
        wait_until(lambda: has_logged(tmp_path)() and len(read_metrics(tmp_path)) >= 3, driver)
        family = driver.children(recursive=True)
        log = (tmp_path / "exp_001/workers/engine-0.log").read_text()  # vLLM does not always rename its processes
        (core,) = (process for process in family if f"(EngineCore pid={process.pid})" in log)
        core.kill()
        _, errors = driver.communicate(timeout=30)
    metrics = read_metrics(tmp_path)
    assert min(series(metrics, "train/grad_norm")) > 0 and max(series(metrics, "train/refit_probe_error")) < 1e-3
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001
    assert driver.returncode == 1 and "engine 0 on 127.0.0.1 failed" in errors and survivors(family) == []


@pytest.mark.nightly
def test_our_scheduler_gives_the_responses_of_vllms_own(checkpoints, tmp_path):
    overrides = [*SHORT, *VLLM, *on_checkpoint(checkpoints["vllm-dense"]), "grpo.max_num_steps=1"]
    for name, own in {"ours": [], "theirs": ["+policy.generation.vllm_kwargs.scheduler_cls=null"]}.items():
        train(tmp_path / name, *overrides, *own, f"grpo.rollout_dumps.write_dir={tmp_path}/{name}/dumps")
        assert ("custom scheduler" in (tmp_path / name / "exp_001/workers/engine-0.log").read_text()) == (not own)
    ours, theirs = (read_dump(tmp_path / name / "dumps/step_1.parquet")[1] for name in ("ours", "theirs"))
    for a, b in zip((row.trajectory for row in ours), (row.trajectory for row in theirs), strict=True):
        assert np.array_equal(a.response, b.response) and a.logprobs == pytest.approx(b.logprobs, abs=1e-4)
    assert max(len(row.trajectory.response) for row in ours) > 2


@pytest.mark.nightly
def test_an_engine_that_cannot_start_names_the_cause(checkpoints, tmp_path):
    too_small = "policy.generation.vllm_kwargs.kv_cache_memory_bytes=1000"
    errors = failure(command(tmp_path, *SHORT, *VLLM, *on_checkpoint(checkpoints["vllm-dense"]), too_small))
    assert re.search("vLLM did not start: ValueError: No available memory", errors) and "root cause" not in errors


@pytest.mark.nightly
def test_an_adapter_whose_every_target_is_merged(checkpoints, tmp_path):
    merged = lora(target_modules="[o_proj]", merged_modules="[o_proj]") + megatron(**{"optimizer.lr": 1e-2})
    awake = "policy.generation.colocated.offload_engine=nothing"
    metrics = train(tmp_path, *SHORT, *VLLM, *on_checkpoint(checkpoints["vllm-dense"]), *merged, awake)
    assert min(series(metrics, "train/grad_norm")) > 0 and max(series(metrics, "train/token_mult_prob_error")) < 1.001


@pytest.mark.nightly
@pytest.mark.parametrize(("fault", "lost"), [("LosesAWorker", "engine"), ("KillsThePolicy", "policy")])
def test_a_rank_that_is_killed_in_a_transfer_is_replaced(checkpoints, tmp_path, fault, lost):
    saving = f"checkpointing={{enabled:true,save_period:1,checkpoint_dir:'{tmp_path}/saved'}}"
    overrides = [*VLLM, *on_checkpoint(checkpoints["vllm-dense"]), saving]
    overrides += ["policy.generation={refit_bucket_mb:0.1,colocated:{enabled:false}}"]
    result = run(broken(f"vllm_faults:{fault}InATransfer", tmp_path, *overrides))
    assert result.returncode == 0 and read_metrics(tmp_path)[-1][f"train/{lost}_restarts"] == 1, result.stderr


@pytest.mark.nightly
def test_a_stale_prefix_cache_stops_the_run(checkpoints, tmp_path):
    # Not colocated, since going to sleep empties the cache as well.
    overrides = [*VLLM, *on_checkpoint(checkpoints["vllm-dense"]), "policy.generation.colocated.enabled=false"]
    errors = failure(
        broken("vllm_faults:KeepsItsPrefixCache", tmp_path, *overrides, "policy.generation.stop_strings=[ab]")
    )
    assert "version 1 failed: engine 0 has a stale prefix cache" in errors


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("KeepsALayer", "version 1 failed: engine 0 kept its old weights in layer 1's attention"),
        ("SwapsExperts", "holds layer 1's experts.1.gate_proj in the place of layer 1's experts.0.gate_proj"),
    ],
)
def test_a_loader_that_goes_wrong_later_stops_the_run(checkpoints, tmp_path, engine, expected):
    errors = failure(broken(f"vllm_faults:{engine}", tmp_path, *VLLM, *on_checkpoint(checkpoints["vllm-moe"])))
    assert expected in errors


@pytest.mark.nightly
def test_episodes_of_several_turns_stay_exact_and_a_core_that_freezes_or_dies_is_replaced(checkpoints, tmp_path):
    turns = [
        "env.letters={reward:null,step:tests.support.rewards.chatter}",
        "grpo={max_rollout_turns:3,max_num_steps:6}",
    ]
    overrides = [*SHORT, *VLLM, *on_checkpoint(checkpoints["vllm-dense"]), *turns, "cluster.heartbeat_timeout_s=20"]
    with running(broken("vllm_faults:LosesItsCoreTwice", tmp_path, *overrides)) as driver:
        wait_until(has_logged(tmp_path), driver)
        family = driver.children(recursive=True)
        _, errors = driver.communicate(timeout=HUNG_AFTER_S)
    assert driver.returncode == 0 and survivors(family) == [], errors
    metrics = read_metrics(tmp_path)
    assert metrics[-1]["train/engine_restarts"] == 2 and series(metrics, "train/avg_turns_per_sample") == [3] * 6
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001


@pytest.mark.nightly
@pytest.mark.parametrize("recomputes", [True, False])
def test_a_refit_in_the_middle_of_responses(checkpoints, tmp_path, recomputes):
    overrides = [
        f"grpo={{num_prompts_per_step:2,max_num_steps:4,async_grpo:{{recompute_kv_cache_after_weight_updates:{recomputes}}}}}",
        "policy.generation={max_new_tokens:140,stop_token_ids:[],vllm_kwargs:{max_num_seqs:12}}",
        f"grpo.rollout_dumps.write_dir={tmp_path}/dumps",
    ]
    model = on_checkpoint(checkpoints["vllm-dense"])
    metrics = train(tmp_path, *SHORT, *VLLM, *model, *overrides, recipe=f"{TINY}-async")
    assert max(series(metrics, "train/fresh_logprob_error")) < 1e-3
    split = []
    for step in range(2, 5):
        for row in read_dump(tmp_path / "dumps" / f"step_{step}.parquet")[1]:
            is_new, errors = row.trajectory.versions == step - 1, abs(row.trainer_logprobs - row.trajectory.logprobs)
            if is_new.any() and not is_new[0]:
                split.append((errors[~is_new][-1], errors[is_new].max()))
            elif is_new[0] and recomputes:
                assert errors.max() < 1e-3
    last_old, worst_new = np.array(split).T
    assert np.median(last_old) > 1e-3 and (worst_new.max() < 1e-3) == recomputes


PARALLEL = ["policy.generation.vllm_cfg={tensor_parallel_size:2,expert_parallel_size:2}"]
INTERPRETED = ["+policy.generation.vllm_cfg.env_vars.TRITON_INTERPRET='1'", "grpo.num_generations_per_prompt=2"]


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("vllm-dense", lora(dim=4, target_modules="[all-linear,lm_head]")),
        ("vllm-moe", lora(expert_layout="shared_outer", target_modules="[all-linear,experts.down_proj]")),
        ("vllm-moe", lora() + PARALLEL),
    ],
    ids=["dense", "latent, shared outer", "latent, parallel experts"],
)
@pytest.mark.nightly
def test_an_adapter_on_every_linear_stays_exact(checkpoints, tmp_path, model, overrides):
    metrics = train(
        tmp_path, *SHORT, *VLLM, *on_checkpoint(checkpoints[model]), *overrides, *megatron(**{"optimizer.lr": 1e-2})
    )
    assert min(series(metrics, "train/grad_norm")) > 0 and max(series(metrics, "train/refit_probe_error")) < 1e-3
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001


@pytest.mark.nightly
def test_an_ignored_target_is_caught_at_start_up(checkpoints, tmp_path):
    overrides = [*VLLM, *on_checkpoint(checkpoints["vllm-moe"]), *lora(target_modules="[o_proj,q_b_proj]")]
    errors = failure(broken("vllm_faults:AdaptsNoQueries", tmp_path, *overrides))
    assert "does not apply the adapter of self_attn.q_b_proj" in errors and not has_logged(tmp_path)()


@pytest.mark.nightly
def test_vllm_loads_our_fp8_blocks_under_an_adapter(checkpoints, tmp_path):
    adapter = lora(target_modules="[kv_b_proj,gate_up_proj]")
    kept = "policy.generation.vllm_cfg={num_last_layers_in_bf16:1,quantization_ignored_layer_kws:[0.self_attn.q_a]}"
    metrics = train(tmp_path, *SHORT, *VLLM, *on_checkpoint(checkpoints["vllm-fp8"]), *FP8, kept, *adapter)
    assert max(series(metrics, "train/refit_probe_error")) < 0.06  # one wrong matrix gives about 0.3


TP2 = ["policy.generation.vllm_cfg.tensor_parallel_size=2"]
APART, TWO_RANKS = ["policy.generation.colocated.enabled=false"], ["cluster.cpu_ranks=2", *megatron(tp=2)]
SHARDED = {  # the model, the probe's limit, and overrides
    "experts": ("vllm-moe", 1e-3, TP2 + TWO_RANKS),
    "own experts": ("vllm-moe", 1e-3, PARALLEL + APART),
    "adapter": ("vllm-moe", 1e-3, TP2 + lora()),
    "fp8": ("vllm-fp8", 0.06, TP2 + FP8),
    "llama": ("vllm-llama", 1e-3, TP2 + APART),
    "tied": ("vllm-tied", 1e-3, TP2 + TWO_RANKS + lora()),
    "qwen3-moe": ("vllm-qwen3-moe", 1e-3, TP2),
    "qwen3.5": ("vllm-qwen3.5-moe", 0.2, [*TP2, "policy.precision=bfloat16"]),
    "stages": ("vllm-tied", 1e-3, ["policy.generation.vllm_cfg.pipeline_parallel_size=2"]),
}


@pytest.mark.nightly
@pytest.mark.parametrize("case", SHARDED)
def test_a_worker_is_sent_only_what_it_keeps(checkpoints, tmp_path, case):
    name, limit, own = SHARDED[case]
    overrides = [*VLLM, *on_checkpoint(checkpoints[name]), *own, "grpo.max_num_steps=2"]
    result = run(broken("vllm_faults:CountsItsBytes", tmp_path, *overrides))
    assert result.returncode == 0, result.stdout + result.stderr
    assert max(series(read_metrics(tmp_path), "train/refit_probe_error")) < limit
    model = read_model((config := tiny(*overrides)).policy)
    expected = received_bytes(config, model, (weight for weight in model.weights if not weight.expert))
    assert f"{expected} bytes a worker" in (log := (tmp_path / "exp_001/workers/engine-0.log").read_text())
    if case == "experts":  # each worker traces its loaders once, and needs none of them afterwards
        assert len(re.findall(r"load plan: (\d+) names: \1 direct", log)) == 2


@pytest.mark.nightly
def test_vllms_routes_are_replayed_exactly(checkpoints, tmp_path):
    """In float32 the trainer would choose alike, so a route that is off by a token or a layer shows."""
    overrides = [*on_checkpoint(checkpoints["vllm-moe"]), *REPLAY, f"grpo.rollout_dumps.write_dir={tmp_path}/dumps"]
    metrics = train(tmp_path, *SHORT, *VLLM, *INTERPRETED, *overrides, "grpo.max_num_steps=2")
    assert series(metrics, "train/router_replay/rerouted_share") == [0, 0]
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001
    header, rows = read_dump(tmp_path / "dumps" / "step_2.parquet")
    assert header.route_shape == [2, 2] and len(set(rows[0].trajectory.replay.routed_experts.ravel())) > 4


@pytest.mark.nightly
def test_the_mtp_layer_drafts_once_it_is_refitted(checkpoints, tmp_path):
    folder = as_token_pairs(shutil.copytree(checkpoints["vllm-moe"], tmp_path / "model"))
    drafts = "+policy.generation.vllm_kwargs.speculative_config={method:mtp,num_speculative_tokens:1}"
    trained = megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.1, **{"optimizer.lr": 1e-6})
    metrics = train(
        tmp_path, *SHORT, *VLLM, *INTERPRETED, *on_checkpoint(folder), drafts, *trained, *REPLAY, "grpo.max_num_steps=2"
    )
    assert min(series(metrics, "train/draft_acceptance_rate")) > 0.5  # 1 in 288 by chance
    assert series(metrics, "train/router_replay/rerouted_share") == [0, 0]
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001


@pytest.mark.nightly
@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5-moe", "deepseek-v3", "qwen3-moe", "glm4.5", "olmo2"])
def test_the_other_families_stay_exact_after_a_refit(checkpoints, tmp_path, family):
    """vLLM's Gated DeltaNet has no float32 on a CPU. In bfloat16, the embedded engine is at 1.18 on this model."""
    precision, limit = ("bfloat16", 1.3) if family == "qwen3.5-moe" else ("float32", 1.001)
    overrides = [*on_checkpoint(checkpoints[f"vllm-{family}"]), "grpo.max_num_steps=2", f"policy.precision={precision}"]
    assert max(series(train(tmp_path, *SHORT, *VLLM, *overrides), "train/token_mult_prob_error")) < limit


@pytest.mark.nightly
def test_responses_that_an_agent_hangs_up_on_are_aborted_and_the_refit_goes_on(checkpoints, tmp_path):
    overrides = [*SHORT, *VLLM, *on_checkpoint(checkpoints["vllm-dense"]), "policy.generation.max_new_tokens=150"]
    overrides += ["env.letters={reward:null,function:tests.support.branching_agent.impatient}"]
    metrics = train(tmp_path, *overrides, "grpo={num_prompts_per_step:2,num_generations_per_prompt:4}")
    assert len(metrics) == 3 and min(series(metrics, "train/unused_responses_per_sample")) > 0
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001


@pytest.mark.nightly
def test_an_abort_frees_the_blocks_of_a_running_response(checkpoints, tmp_path):
    overrides = [*VLLM, *on_checkpoint(checkpoints["vllm-dense"]), "grpo.max_num_steps=1"]
    result = run(broken("vllm_faults:AbortsALongResponse", tmp_path, *overrides))
    assert result.returncode == 0, result.stderr
    log = (tmp_path / "exp_001/workers/engine-0.log").read_text()
    assert set(re.findall("ended .*, free .*", log)) == {"ended [-2], free False; aborted {-1: None}, free True"}
