"""Whole LoRA runs of the mini GLM-5.2 on one GPU, in bfloat16, with prompts of over twice index_topk."""

import json

import pytest

from tests.support.recipes import FP8, NEMO_RL, megatron, run, series, train

SHARED_OUTER, REFERENCE = megatron(**{"peft.expert_layout": "shared_outer"}), megatron(reference_kernels="[attention]")
SETTINGS = {
    "per_expert-fused": [],
    "per_expert-reference": REFERENCE,
    "shared_outer-fused": SHARED_OUTER,
    "shared_outer-reference": SHARED_OUTER + REFERENCE,
    "fp8": FP8,
}
WHOLE_MODEL_BYTES = 6.6e9


@pytest.mark.gpu
@pytest.mark.parametrize("setting", SETTINGS)
def test_it_trains_with_small_refits_and_replay_narrows_the_mismatch(shared_data, tmp_path, setting):
    overrides = [
        f"data.train.data_path={shared_data}/gsm8k/train.jsonl",
        f"grpo={{max_num_steps:3,rollout_dumps:{{write_dir:'{tmp_path}/dumps'}}}}",
        *SETTINGS[setting],
    ]
    metrics = train(tmp_path, *overrides, recipe="grpo-glm5.2-mini-1n1g-megatron-lora")
    report = json.loads(run([*NEMO_RL, "diagnose", tmp_path / "dumps", "--json"]).stdout)
    ((side, mismatch),) = report["by_attention"].items()
    print(setting, mismatch, "rerouted:", series(metrics, "train/router_replay/rerouted_share"))
    assert side == "beyond index_topk" and mismatch["error"] < mismatch["error_without_replay"]
    assert len(norms := series(metrics, "train/grad_norm")) == 3 and min(norms) > 0
    assert max(series(metrics, "train/refit_bytes")) < 0.05 * WHOLE_MODEL_BYTES
