"""Agents of both SDKs train with vLLM on the policy's GPU."""

import pytest

from tests.support.agent_runs import assert_trained_on_trees, mix_of
from tests.support.miniatures import GENERATION, VLLM, miniature
from tests.support.models import VOCAB
from tests.support.recipes import series, train

AGENTS = ["chat_completions", "responses", "messages", "command"]


@pytest.mark.gpu
def test_agents_train_with_colocated_vllm(tmp_path):
    changes = {
        f"{GENERATION}.colocated.enabled": True,
        f"{GENERATION}.max_new_tokens": 6,
        f"{VLLM}.enforce_eager": True,
        "policy.hf_config_overrides": {"vocab_size": VOCAB},
    }
    recipe = miniature("grpo-qwen3-30b-a3b-2n8g-megatron", tmp_path, changes)
    overrides = [*mix_of(tmp_path, VOCAB, AGENTS), f"grpo.rollout_dumps.write_dir={tmp_path}/dumps"]
    metrics = train(tmp_path / "logs", *overrides, "policy.max_total_sequence_length=1024", recipe=recipe)
    print(series(metrics, "train/token_mult_prob_error"))
    assert len(metrics) == 3
    assert_trained_on_trees(metrics, tmp_path / "dumps", AGENTS, limit=1.03)
