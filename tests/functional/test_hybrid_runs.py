"""Whole runs of Qwen3-Next, MiniMax-M2, Gemma 3, Nemotron-H and GLM-5.3-Flash."""

import pytest

from tests.functional.test_family_runs import TASK
from tests.functional.test_vllm import VLLM
from tests.support import one_process
from tests.support.miniatures import miniature
from tests.support.models import FOR_VLLM, NIGHTLY_FAMILIES
from tests.support.recipes import REPLAY, SHORT, lora, megatron, on_checkpoint, series, train

RECIPES = [
    "grpo-qwen3-next-80b-a3b-4n8g-megatron",
    "grpo-minimax-m2-16n8g-megatron",
    "grpo-gemma3-27b-2n8g-megatron",
    "grpo-nemotron3-nano-30b-a3b-2n8g-megatron",
    "grpo-glm5.3-flash-24n8g-megatron",
]
ADAPTER = lora(lora_B_init_method="normal")
FP8 = [*megatron(fp8_cfg="{enabled:true}"), "policy.generation.vllm_cfg.precision=fp8", "policy.precision=bfloat16"]
# The overrides, and the limit on the error that rounding leaves.
SETTINGS = {
    "whole": ([], 1.001),
    "adapter": (ADAPTER, 1.001),
    "int4 base": (lora(base_precision="int4"), 1.001),
    "fp8": ([*FP8, "policy.generation.guard={max_logprob_error:1,max_probe_error:1}"], 2),
}


@pytest.mark.nightly
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", NIGHTLY_FAMILIES)
def test_the_embedded_engine_follows_the_trainer(checkpoints, tmp_path, family, setting):
    overrides, limit = SETTINGS[setting]
    replay = REPLAY * ("num_experts_per_tok" in NIGHTLY_FAMILIES[family])
    metrics = one_process.train(tmp_path, *on_checkpoint(checkpoints[family]), *TASK, *replay, *overrides)
    assert max(series(metrics, "train/token_mult_prob_error")) < limit and min(series(metrics, "train/grad_norm")) > 0
    assert setting == "fp8" or not (replay and any(series(metrics, "train/router_replay/rerouted_share")))


@pytest.mark.nightly
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_rehearses(recipe):
    output = one_process.run("rehearse", "--offline", "--in-process", "--config", recipe).stdout
    assert "The rehearsal passed" in output


@pytest.mark.vllm
@pytest.mark.nightly
@pytest.mark.parametrize("adapter", [[], ADAPTER], ids=["whole", "adapter"])
@pytest.mark.parametrize("family", [name for name in NIGHTLY_FAMILIES if f"vllm-{name}" in FOR_VLLM])
def test_vllm_on_a_cpu_follows_the_trainer(checkpoints, tmp_path, family, adapter):
    """vLLM's Gated DeltaNet has no float32, and on a CPU its Mamba keeps no states for a prefix cache."""
    precision, limit = ("bfloat16", 1.3) if family == "qwen3-next" else ("float32", 1.001)
    overrides = [*on_checkpoint(checkpoints[f"vllm-{family}"]), "grpo.max_num_steps=2", f"policy.precision={precision}"]
    overrides += ["policy.generation.vllm_cfg.enable_prefix_caching=false"] * ("nemotron" in family)
    assert max(series(train(tmp_path, *SHORT, *VLLM, *overrides, *adapter), "train/token_mult_prob_error")) < limit


@pytest.mark.gpu
@pytest.mark.parametrize("adapter", [False, True], ids=["whole", "adapter"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_three_steps_with_vllm_on_a_gpu(tmp_path, recipe, adapter):
    """The miniature keeps the real sizes of heads and states."""
    changes = {"policy.generation.vllm_cfg.enforce_eager": True, "policy.megatron_cfg.peft.enabled": adapter}
    metrics = train(tmp_path / "logs", recipe=miniature(recipe, tmp_path, changes))
    assert len(errors := series(metrics, "train/token_mult_prob_error")) == 3 and max(errors) < 1.1
    assert min(series(metrics, "train/grad_norm")) > 0
