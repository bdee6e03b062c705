"""The production path: Megatron, vLLM and NCCL on GPUs. One is enough, as ranks share it."""

import json
import re

import pytest
from tinker import AdamParams, ModelInput, SamplingParams

from nemo_rl.planning import engines
from nemo_rl.records.dump import read_dump
from tests.support.miniatures import GENERATION, VLLM, miniature
from tests.support.models import as_token_pairs, write_checkpoint
from tests.support.recipes import (
    FLAGSHIP,
    NEMO_RL,
    ROOT,
    SHORT,
    broken,
    command,
    failure,
    lora,
    on_checkpoint,
    read_metrics,
    run,
    series,
    train,
)
from tests.support.server import Server, datum

pytestmark = pytest.mark.gpu

SMOLLM2, GLM_LORA = "grpo-smollm2-135m-1n1g-megatron", "grpo-glm5.2-8n8g-megatron-lora"
FLASH, QWEN_MOE = "grpo-glm4.7-flash-1n8g-megatron", "grpo-qwen3-30b-a3b-2n8g-megatron"
APART, EAGER = {f"{GENERATION}.colocated.enabled": False}, {f"{VLLM}.enforce_eager": True}
FP8_CACHE = {f"{VLLM}.kv_cache_dtype": "fp8"}
SHARED_OUTER = {"policy.megatron_cfg.peft.expert_layout": "shared_outer", f"{VLLM}.enforce_eager": False}
# On Hopper, the default kernels need FlashInfer in vLLM and TileLang in the trainer, which are too large to pack.
PLAIN_DELTA_NET = {f"{GENERATION}.vllm_kwargs.gdn_prefill_backend": "triton", "policy.precision": "float32"}
SETTINGS = {  # the recipe, what changes in it, and the most that token_mult_prob_error may be
    "glm5.2-shared-outer": (GLM_LORA, SHARED_OUTER | {f"{GENERATION}.colocated.offload_engine": "cache"}, 1.03),
    "glm4.5": ("grpo-glm4.5-air-4n8g-megatron", EAGER, 1.03),
    "deepseek-v3-fp8": ("grpo-deepseek-v3-32n8g-megatron", EAGER | {f"{VLLM}.precision": "fp8"}, 1.15),
    "deepseek-v3.2-fp8-cache": ("grpo-deepseek-v3.2-32n8g-megatron", EAGER | FP8_CACHE, 1.1),
    "moonlight": ("grpo-moonlight-16b-1n8g-megatron", EAGER, 1.03),
    "qwen2.5-fp8-cache": ("grpo-qwen2.5-1.5b-2n8g-megatron-yarn", EAGER | FP8_CACHE, 1.1),
    "qwen3-moe-stages": (QWEN_MOE, EAGER | {engines.PIPELINE: 2, "policy.router_replay.enabled": False}, 1.03),
    "qwen3.5": ("grpo-qwen3.5-35b-a3b-2n8g-megatron", EAGER | PLAIN_DELTA_NET, 1.06),
    "olmo2": ("grpo-olmo2-7b-1n8g-megatron", EAGER, 1.03),
    "gpt-oss": ("grpo-gptoss-20b-1n8g-megatron-lora", EAGER, 1.03),
}


@pytest.mark.parametrize("recipe", [SMOLLM2, f"{SMOLLM2}-lora"])
def test_smollm2_learns_to_add(tmp_path, recipe):
    accuracy = series(train(tmp_path, "checkpointing.enabled=false", recipe=recipe), "validation/accuracy")
    assert accuracy[0] < 0.3 and accuracy[-1] >= 0.7


def test_vllm_sizes_its_own_cache_when_a_step_could_fill_its_share(tmp_path):
    """vLLM measures the free memory to do so, so nothing else may use the GPU."""
    overrides = [
        "grpo={max_num_steps:3,val_at_start:false,val_at_end:false}",
        "policy.max_total_sequence_length=8192",
        "checkpointing.enabled=false",
        f"{GENERATION}={{colocated:{{offload_engine:everything,offload_policy:true}}}}",
        f"{VLLM}={{gpu_memory_utilization:0.1,enforce_eager:true}}",
    ]
    assert max(series(train(tmp_path, *overrides, recipe=SMOLLM2), "train/token_mult_prob_error")) < 1.06
    assert "Available KV cache memory" in (tmp_path / "exp_001/workers/engine-0.log").read_text()


@pytest.mark.parametrize("adapter", [[], lora()], ids=["full", "lora"])
def test_a_gradient_that_is_not_finite_changes_no_weight(tmp_path, adapter):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input": own * 9}) + "\n" for own in ("ab", "ee", "ab")))
    overrides = [
        f"data.train={{dataset_name:ResponseDataset,data_path:'{tmp_path}/rows.jsonl',split_validation_size:0}}",
        "data.shuffle=false",
        "grpo={num_prompts_per_step:1,num_generations_per_prompt:32,max_num_steps:3,normalize_rewards:false}",
        "env.letters.reward=tests.support.rewards.huge",
        "cluster.gpus_per_node=1",
    ]
    metrics = train(tmp_path, *SHORT, *overrides, *adapter)
    assert [row.get("train/skipped_updates", 0) for row in metrics] == [0, 1, 0]
    assert metrics[1]["train/refit_probe_error"] == metrics[0]["train/refit_probe_error"]
    assert 0 < metrics[2]["train/grad_norm"] < 100


@pytest.mark.parametrize("recipe", [FLAGSHIP, GLM_LORA, FLASH])
def test_a_large_recipe_rehearses(tmp_path, recipe):
    result = run([*NEMO_RL, "rehearse", "--config", recipe, "--offline", "--device=cuda", "--keep", tmp_path / "kept"])
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "Resumed from" in result.stdout and re.search(r"vLLM +TP \d+.* TP 2", result.stdout)


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "rm", "ppo"])
def test_each_other_algorithm_rehearses(tmp_path, algorithm):
    recipe = "sft-glm5.2-64n8g-megatron" if algorithm == "sft" else f"{algorithm}-glm5.2-8n8g-megatron-lora"
    result = run([*NEMO_RL, "rehearse", "--config", recipe, "--offline", "--device=cuda", "--keep", tmp_path / "kept"])
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "Resumed from" in result.stdout


@pytest.mark.parametrize("recipe", ["ppo-glm5.2-tiny-1n0g-megatron", "ppo-glm5.2-tiny-1n0g-megatron-lora"])
def test_each_kind_of_critic_learns_in_bfloat16(tmp_path, recipe):
    overrides = ["cluster.gpus_per_node=1", "policy.precision=bfloat16", "checkpointing.enabled=false"]
    metrics = train(tmp_path, *overrides, "ppo={max_num_steps:12,val_at_start:false,val_at_end:false}", recipe=recipe)
    rewards, values = series(metrics, "train/reward"), series(metrics, "critic/values_mean")
    assert sum(rewards[-3:]) > 2 * sum(rewards[:3])
    assert values[0] == 0 and 0.3 * rewards[-1] < values[-1] < 1.5 * rewards[-1]


@pytest.mark.parametrize("setting", SETTINGS)
def test_vllm_agrees_with_the_trainer(tmp_path, setting):
    recipe, changes, limit = SETTINGS[setting]
    metrics = train(tmp_path / "logs", recipe=miniature(recipe, tmp_path, changes))
    assert len(errors := series(metrics, "train/token_mult_prob_error")) == 3 and max(errors) < limit
    assert min(series(metrics, "train/grad_norm")) > 0


def test_the_mtp_layer_drafts(tmp_path):
    drafts = {f"{GENERATION}.vllm_kwargs.speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    recipe = miniature(FLASH, tmp_path, EAGER | drafts | {"policy.megatron_cfg.optimizer.lr": 1e-6})
    write_checkpoint(json.loads((tmp_path / "model/config.json").read_text()), tmp_path / "pairs")
    metrics = train(tmp_path / "logs", *on_checkpoint(as_token_pairs(tmp_path / "pairs")), recipe=recipe)
    assert min(series(metrics, "train/draft_acceptance_rate")) > 0.5


def test_engines_in_lockstep_are_refitted_in_the_middle_of_responses(tmp_path):
    changes = APART | EAGER | {engines.EXPERT: 2, f"{GENERATION}.vllm_kwargs.max_num_seqs": 12}
    overrides = [
        "grpo={max_num_steps:4,async_grpo:{enabled:true,in_flight_weight_updates:true}}",
        f"{GENERATION}={{max_new_tokens:64,stop_token_ids:[]}}",
        "policy.megatron_cfg.optimizer.lr=1e-5",
        f"grpo.rollout_dumps.write_dir={tmp_path}/dumps",
    ]
    metrics = train(tmp_path / "logs", *overrides, recipe=miniature(QWEN_MOE, tmp_path, changes))
    assert max(series(metrics, "train/fresh_logprob_error")) < 0.03
    versions = [row.trajectory.versions for path in tmp_path.glob("dumps/*.parquet") for row in read_dump(path)[1]]
    assert any(own[0] < own[-1] for own in versions)


@pytest.mark.parametrize(
    ("fault", "recipe", "cause"),
    [
        ("KeepsALayer", FLAGSHIP, "version 1 failed: .* layer 1"),
        ("SwapsExperts", FLAGSHIP, "holds layer 2's experts.1.gate_proj in the place of layer 2's experts.0"),
        ("AdaptsNoQueries", GLM_LORA, "does not apply the adapter of self_attn.q_b_proj"),
    ],
    ids=["stale-layer", "swapped-experts", "ignored-adapter"],
)
def test_a_fault_in_the_engine_stops_the_run_at_once(tmp_path, fault, recipe, cause):
    overrides = ["--config", miniature(recipe, tmp_path), "policy.train_global_batch_size=32"]
    print(errors := failure(broken(f"vllm_faults:{fault}", tmp_path / "logs", *overrides)))
    assert re.search(cause, errors)


@pytest.mark.parametrize(
    ("fault", "metric"),
    [("LosesAWorkerInATransfer", "engine_restarts"), ("KillsThePolicyInATransfer", "policy_restarts")],
    ids=["engine", "policy"],
)
def test_a_rank_that_is_killed_in_the_middle_of_a_transfer_is_replaced(tmp_path, fault, metric):
    changes = APART | EAGER | {f"{GENERATION}.refit_bucket_mb": 8, "checkpointing.enabled": True}
    changes |= {"checkpointing.save_period": 1, "cluster.max_engine_restarts": 1, "cluster.max_policy_restarts": 1}
    recipe, script = miniature(QWEN_MOE, tmp_path, changes), ROOT / "tests/support/faults.py"
    python, script, *rest = command(tmp_path / "logs", recipe=recipe, script=script)
    result = run([python, script, f"tests.support.vllm_faults:{fault}", *rest])
    assert result.returncode == 0, result.stdout + result.stderr
    *_, last = metrics = read_metrics(tmp_path / "logs")
    assert series(metrics, "step") == [1, 2, 3] and max(series(metrics, "train/token_mult_prob_error")) < 1.03
    assert {name: count for name, count in last.items() if "_restarts" in name} == {f"train/{metric}": 1}


def test_the_server_trains_an_adapter_and_vllm_samples_it(checkpoints, tmp_path):
    on_gpu = ["cluster.gpus_per_node=1", "policy.precision=bfloat16", *lora(target_modules="[all-linear]")]
    on_gpu += [f"{GENERATION}={{backend:vllm,vllm_cfg:{{enforce_eager:true}}}}"]
    with Server(checkpoints["vllm-dense"], tmp_path, *on_gpu) as server:
        trainer, counting = server.trainer(rank=8, train_unembed=False), list(range(1, 17))
        data = [datum(counting[:-1], target_tokens=counting[1:], weights=[1 / 15] * 15)]
        for _ in range(30):
            trainer.forward_backward(data, "cross_entropy")
            trainer.optim_step(AdamParams(learning_rate=1e-2)).result()
        sampler = trainer.save_weights_and_get_sampling_client().result()
        sampled = sampler.sample(ModelInput.from_ints(counting[:3]), 1, SamplingParams(max_tokens=5, temperature=0))
        assert sampled.result().sequences[0].tokens == counting[3:8]
