import pytest

from nemo_rl.models.model import read_model
from nemo_rl.planning.engine_weights import (
    engine_quantisation,
    held_bytes,
    quantisation_problems,
    trainer_shard_problems,
)
from tests.support.recipes import FP8, lora, megatron, tiny

VLLM = ["policy.generation.backend=vllm", "policy.precision=bfloat16"]
TP = "policy.generation.vllm_cfg.tensor_parallel_size"


def sizes(**changes):
    whole = dict.fromkeys(["hidden_size", "q_lora_rank", "intermediate_size", "moe_intermediate_size"], 128)
    return [f"++policy.hf_config_overrides.{key}={size}" for key, size in (whole | changes).items()]


def described(form, *overrides):
    policy = tiny(*sizes(), *lora(base_precision=form, target_modules="[all-linear]"), *overrides).policy
    return policy, read_model(policy)


@pytest.mark.parametrize(
    ("form", "overrides", "bits"),
    [
        ("int4", VLLM, 4.5),
        ("fp8", VLLM, 8 + 32 / 128**2),
        ("nf4", VLLM, 16),
        ("int4", VLLM[:1], 32),
        ("int4", VLLM[1:], 16),
        ("fp8", [*VLLM[1:], *FP8], 16),
    ],
)
def test_the_bits_that_an_engine_holds_for_a_value_of_an_expert(form, overrides, bits):
    policy, model = described(form, *overrides)
    expert = next(weight for weight in model.weights if weight.expert is not None)
    assert 8 * held_bytes(policy, model)(expert) / expert.size == bits


def test_a_merged_weight_is_not_quantised_in_the_engine():
    policy, model = described("int4", *VLLM)
    held = engine_quantisation(policy.generation, model)
    lacking = [weight for weight in model.weights if model.form_of(weight) and not held.covers(weight)]
    assert {weight.module.rpartition(".")[2] for weight in lacking} == {"kv_b_proj"}


@pytest.mark.parametrize(
    ("form", "overrides", "cause"),
    [
        ("int4", FP8, "FP8 would round it a second time"),
        ("int4", [f"{TP}=8"], "whole groups of 32"),
        ("int4", sizes(hidden_size=96), "multiple of 128, not 96"),
        ("int4", megatron(etp=8), "128 columns over 8 ranks cuts one"),
        ("fp8", [f"{TP}=2"], "whole 128x128 blocks"),
        ("fp8", sizes(q_lora_rank=96), "q_a_proj with the next matrix"),
        ("mxfp4", [], "no other model in that"),
    ],
)
def test_what_vllm_cannot_hold_is_refused(form, overrides, cause):
    def causes(*own):
        policy, model = described(form, *own)
        problems = [*quantisation_problems(policy.generation, model), *trainer_shard_problems(policy, model)]
        return [problem.cause for problem in problems]

    (found,) = causes(*VLLM, *overrides)
    assert cause in found and not causes(*VLLM * (form != "mxfp4"))


def test_a_base_that_is_published_in_fp8_keeps_its_scales_only_with_fp8_products():
    def fixes(*own):
        policy = tiny(*VLLM, "policy.model_name=deepseek-ai/DeepSeek-V3", "policy.random_init=false", *own).policy
        model = read_model(policy, use_published_sizes=True)
        return [problem.fixes for problem in quantisation_problems(policy.generation, model)]

    adapter = [*lora(base_precision="fp8"), "policy.hf_config_overrides=null"]
    assert fixes(*adapter) == [({"policy.generation.vllm_cfg.precision": "fp8"},)] and not fixes(*adapter, *FP8)
