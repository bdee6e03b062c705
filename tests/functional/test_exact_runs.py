"""Whole runs in exact mode, with vLLM on one GPU."""

import pytest
from transformers import AutoTokenizer

from nemo_rl.planning import engines
from nemo_rl.planning.exact import EXACT
from tests.support.miniatures import GENERATION, VLLM, miniature
from tests.support.recipes import series, train

pytestmark = pytest.mark.gpu

# vLLM then cuts its prefills, which the trainer does not.
CHUNKED = {f"{VLLM}.enforce_eager": True, f"{GENERATION}.vllm_kwargs.max_num_batched_tokens": 64}
FILTERED = {f"{GENERATION}.temperature": 0.7, f"{GENERATION}.top_k": 50, f"{GENERATION}.top_p": 0.9}
SETTINGS = {
    "llama": ("grpo-smollm2-135m-1n1g-megatron", {}),
    "qwen2.5": ("grpo-qwen2.5-1.5b-2n8g-megatron-yarn", CHUNKED | FILTERED),
    "qwen3-moe": ("grpo-qwen3-30b-a3b-2n8g-megatron", {f"{VLLM}.enforce_eager": True, engines.PIPELINE: 2}),
    "glm4.5": ("grpo-glm4.5-air-4n8g-megatron", {f"{GENERATION}.colocated.offload_engine": "everything"}),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_no_bit_differs(tmp_path, setting):
    recipe, changes = SETTINGS[setting]
    changes = changes | {
        EXACT: True,
        "policy.router_replay.enabled": False,
        "policy.hf_config_overrides": {"vocab_size": 272},
    }
    small, saved = miniature(recipe, tmp_path, changes), tmp_path / "model/tokenizer"
    tokenizer = AutoTokenizer.from_pretrained(saved)  # random weights sample every id, so each needs a token
    tokenizer.add_tokens([f"<|{number}|>" for number in range(len(tokenizer), 272)])
    tokenizer.save_pretrained(saved)
    metrics = train(tmp_path / "logs", recipe=small)
    assert series(metrics, "train/token_mult_prob_error") == [1, 1, 1]
    assert series(metrics, "train/differing_tokens") == series(metrics, "train/refit_probe_error") == [0, 0, 0]
    assert min(series(metrics, "train/grad_norm")) > 0
