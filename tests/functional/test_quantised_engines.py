"""Whole runs in which vLLM holds a LoRA run's quantised base."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from nemo_rl.checkpointing.base import BaseWeights
from nemo_rl.checkpointing.fp8 import quantise
from nemo_rl.config import load_config
from nemo_rl.models.fp8 import LAYOUT, SCALE, can_be_fp8
from nemo_rl.models.model import read_model
from nemo_rl.planning import engines
from nemo_rl.planning.refit_sizes import received_bytes
from tests.functional.test_gpu import EAGER, GLM_LORA, QWEN_MOE
from tests.functional.test_vllm import TP2, TWO_RANKS, VLLM
from tests.support import miniatures
from tests.support.recipes import FP8, broken, failure, lora, on_checkpoint, read_metrics, run, series, tiny, train

PEFT = "policy.megatron_cfg.peft"
BASE, TARGETS = f"{PEFT}.base_precision", f"{PEFT}.target_modules"
ADAPTED = ["policy.precision=bfloat16", *lora(target_modules="[o_proj,kv_b_proj,mlp.experts.gate_up_proj]")]
OWN_EXPERTS = ["policy.generation.vllm_cfg.expert_parallel_size=2"]
ON_A_CPU = {  # the model, and overrides
    "int4": ("vllm-fp8", [*ADAPTED, f"{BASE}=int4", *TP2, *TWO_RANKS]),
    "int4, own experts": ("vllm-fp8", [*ADAPTED, f"{BASE}=int4", *TP2, *OWN_EXPERTS, f"{TARGETS}=[gate_up_proj]"]),
    "fp8": ("vllm-fp8", [*ADAPTED, f"{BASE}=fp8", *FP8]),
    "nf4": ("vllm-moe", [*ADAPTED, f"{BASE}=nf4"]),
    "mxfp4": ("vllm-gpt-oss", [*ADAPTED, f"{BASE}=mxfp4", f"{TARGETS}=[o_proj]", "policy.random_init=true"]),
}
SLEEPS = {f"{miniatures.GENERATION}.colocated.offload_engine": "everything"}
FP8_PRODUCTS = {f"{miniatures.VLLM}.precision": "fp8", "loss_fn.use_importance_sampling_correction": True}
ADAPTER = {f"{PEFT}.enabled": True, "policy.megatron_cfg.freeze_moe_router": True, TARGETS: ["o_proj", "gate_up_proj"]}
ON_A_GPU = {  # the recipe, what changes in it, and the most that token_mult_prob_error may be
    "glm5.2-int4": (GLM_LORA, SLEEPS | {BASE: "int4", f"{miniatures.VLLM}.enforce_eager": False}, 1.03),
    "glm5.2-fp8": (GLM_LORA, EAGER | SLEEPS | {BASE: "fp8"}, 1.03),
    "glm5.2-int4-own-experts": (GLM_LORA, EAGER | {BASE: "int4", engines.TENSOR: 2, engines.EXPERT: 2}, 1.03),
    "qwen3-moe-int4-shards": (QWEN_MOE, EAGER | ADAPTER | {BASE: "int4", engines.TENSOR: 2}, 1.03),
    "gpt-oss-mxfp4": (
        "grpo-gptoss-20b-1n8g-megatron-lora",
        EAGER | SLEEPS | {BASE: "mxfp4", TARGETS: ["o_proj"]},
        1.03,
    ),
}


@pytest.mark.vllm
@pytest.mark.nightly
@pytest.mark.parametrize("case", ON_A_CPU)
def test_vllm_is_sent_the_base_as_it_is_held_and_agrees_with_the_trainer(checkpoints, tmp_path, case):
    name, own = ON_A_CPU[case]
    overrides = [*VLLM, *on_checkpoint(checkpoints[name]), *own, "grpo.max_num_steps=2"]
    result = run(broken("vllm_faults:CountsItsBytes", tmp_path, *overrides))
    assert result.returncode == 0, result.stdout + result.stderr
    print(errors := series(metrics := read_metrics(tmp_path), "train/refit_probe_error"))
    assert max(errors) < 0.03 and min(series(metrics, "train/grad_norm")) > 0
    model = read_model((config := tiny(*overrides)).policy)
    expected = received_bytes(config, model, (weight for weight in model.weights if not weight.expert))
    assert f"{expected} bytes a worker" in (tmp_path / "exp_001/workers/engine-0.log").read_text()


@pytest.mark.vllm
@pytest.mark.nightly
def test_int4_experts_that_change_places_stop_the_run(checkpoints, tmp_path):
    overrides = [*VLLM, *on_checkpoint(checkpoints["vllm-fp8"]), *ADAPTED, f"{BASE}=int4"]
    errors = failure(broken("vllm_faults:MisplacesExperts", tmp_path, *overrides))
    assert re.search(r"holds layer 1's experts\.1\.\w+ in the place of layer 1's experts\.0\.", errors)


def publish_in_fp8(recipe):
    """Stores a miniature's random weights as GLM's are published, with scales that are not powers of two."""
    policy = load_config(recipe).policy
    model, folder, tensors = read_model(policy), Path(policy.model_name), {}
    for weight in model.weights:
        values = BaseWeights(replace(model, quantisation=None), None, 0, torch.device("cpu")).read(weight)
        if can_be_fp8(weight):
            values, tensors[weight.name + SCALE] = quantise(values)
        tensors[weight.name] = values
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": LAYOUT}))


@pytest.mark.gpu
def test_vllm_takes_a_base_that_is_published_in_fp8(tmp_path):
    publish_in_fp8(recipe := miniatures.miniature(GLM_LORA, tmp_path, EAGER | SLEEPS | FP8_PRODUCTS | {BASE: "fp8"}))
    metrics = train(tmp_path / "logs", "policy.random_init=false", recipe=recipe)
    assert len(errors := series(metrics, "train/token_mult_prob_error")) == 3 and max(errors) < 1.15


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_A_GPU)
def test_vllms_kernels_agree_with_the_trainer(tmp_path, case):
    recipe, changes, limit = ON_A_GPU[case]
    metrics = train(tmp_path / "logs", recipe=miniatures.miniature(recipe, tmp_path, changes))
    assert len(errors := series(metrics, "train/token_mult_prob_error")) == 3 and max(errors) < limit
    assert min(series(metrics, "train/grad_norm")) > 0
