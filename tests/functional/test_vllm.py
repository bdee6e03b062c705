"""Whole runs with real vLLM on the CPU; see docs/generation.md."""

import pytest

from tests.support.processes import has_logged, running, survivors, wait_until, writers_of
from tests.support.recipes import SHORT, broken, command, failure, megatron, on_checkpoint, read_metrics, series

pytestmark = pytest.mark.vllm
VLLM = [
    "policy.generation={backend:vllm,max_new_tokens:6,refit_bucket_mb:1,vllm_cfg:{enforce_eager:true}}",
    "+policy.generation.vllm_kwargs={max_num_seqs:32,kv_cache_memory_bytes:100000000}",
    "policy.max_total_sequence_length=200",
    "env.letters.reward=nemo_rl.environments.toy.coin_flip",
    "grpo.max_num_steps=3",
    *megatron(optimizer="{lr:1e-3}"),
]


def test_parallel_experts_stay_exact_after_each_refit_until_vllms_process_dies(checkpoints, tmp_path):
    overrides = [*SHORT, *VLLM, *on_checkpoint(checkpoints["vllm-moe"]), "grpo.max_num_steps=999"]
    overrides += [
        "policy.generation={temperature:0.8,top_k:50,vllm_cfg:{tensor_parallel_size:2,expert_parallel_size:2}}"
    ]
    with running(command(tmp_path, *overrides, "cluster.cpu_ranks=2", *megatron(pp=2, first=1))) as driver:
        wait_until(lambda: has_logged(tmp_path)() and len(read_metrics(tmp_path)) >= 3, driver)
        family = driver.children(recursive=True)
        (core,) = (process for process in writers_of("engine-0.log", family) if "EngineCor" in process.name())
        core.kill()
        _, errors = driver.communicate(timeout=30)
    metrics = read_metrics(tmp_path)
    assert min(series(metrics, "train/grad_norm")) > 0 and max(series(metrics, "train/refit_probe_error")) < 1e-3
    assert max(series(metrics, "train/token_mult_prob_error")) < 1.001
    assert driver.returncode == 1 and "engine 0 on 127.0.0.1 failed" in errors and survivors(family) == []


def test_a_stale_prefix_cache_stops_the_run(checkpoints, tmp_path):
    # Not colocated, since going to sleep empties the cache as well.
    overrides = [*VLLM, *on_checkpoint(checkpoints["vllm-dense"]), "policy.generation.colocated.enabled=false"]
    errors = failure(
        broken("vllm_faults:KeepsItsPrefixCache", tmp_path, *overrides, "policy.generation.stop_strings=[ab]")
    )
    assert "version 1 failed: engine 0 has a stale prefix cache" in errors
