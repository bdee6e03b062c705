"""FP8 training in whole models. A value that lies between two of FP8's may round either way, so medians are judged."""

import numpy as np
import pytest
import torch

from nemo_rl.config.problems import RecipeError
from nemo_rl.kernels.fp8 import rounded
from nemo_rl.planning.fp8_training import training_modules
from nemo_rl.planning.plan import make_plan
from tests.support.adapters import trained_adapter
from tests.support.models import load_reference, random_samples, reference_logprobs
from tests.support.ranks import on_ranks
from tests.support.recipes import REPLAY, megatron, on_checkpoint, tiny
from tests.support.training import SAMPLING, Outcome, Rank

FP8 = megatron(fp8_cfg="{enabled:true}")


def one_update(device, overrides):
    return Rank(device, overrides).update(1)


def updates(ranks, device="cpu", **cases):
    results = on_ranks(ranks, {name: (one_update, overrides) for name, overrides in cases.items()}, device)
    return [Outcome.of(records) for records in results.values()]


def distance(first, second):
    return np.median(np.concatenate([np.abs(own - second[sample]) for sample, own in first.items()]))


def gradient_error(actual, expected):
    ours, theirs = (
        torch.cat([own.gradients[name].flatten() for name in expected.gradients]) for own in (actual, expected)
    )
    return float((ours - theirs).norm() / theirs.norm())


def test_what_the_recipe_or_the_engine_keeps_in_bfloat16_stays_out_of_fp8():
    def modules(*overrides):
        config = tiny(*overrides)
        return training_modules(config.policy, make_plan(config).model)

    every, engine = modules(*FP8), "policy.generation.vllm_cfg={precision:fp8,quantization_ignored_layer_kws:[o_proj]}"
    assert not modules() and not any("head" in name or name.endswith((".gate", ".wk")) for name in every)
    inner = modules(*FP8, *megatron(first_last_layers_bf16="true", num_layers_at_start_in_bf16=2))
    assert {name.split(".")[2] for name in every - inner} == {"0", "1", "3"}
    assert every - modules(*FP8, engine) == {name for name in every if name.endswith("o_proj")} != set()
    with pytest.raises(RecipeError, match="No tensor's name holds o_prj"):
        modules(*FP8, "policy.generation.vllm_cfg.quantization_ignored_layer_kws=[o_prj]")


@pytest.mark.slow
def test_logprobs_are_those_of_transformers_with_rounded_weights_and_inputs(checkpoints):
    llama, model = on_checkpoint(checkpoints["llama"]), load_reference(checkpoints["llama"])
    fp8, plain = updates(1, fp8=llama + FP8, plain=llama)
    for linear in (module for module in model.model.modules() if isinstance(module, torch.nn.Linear)):
        linear.weight.data = rounded(linear.weight.data, 128, 128)
        linear.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], 1, 128))
    with torch.no_grad():
        expected = [reference_logprobs(model, sample, SAMPLING.temperature).numpy() for sample in random_samples(1)]
    assert distance(fp8.logprobs, expected) < 1e-4 and distance(plain.logprobs, expected) > 1e-2
    assert 0.01 < gradient_error(fp8, plain) < 0.3


def projections(device, overrides):
    linear = Rank(device, overrides).trainer.model.layers[0].self_attn.in_proj
    x = torch.randn(5, linear.weight.shape[1])
    return (linear(x) - x @ linear.weight.T).abs().amax(0).detach()


@pytest.mark.nightly
def test_a_delta_nets_gates_stay_out_of_fp8(checkpoints):
    (errors,) = on_ranks(1, {0: (projections, on_checkpoint(checkpoints["qwen3.5"]) + FP8)})[0]
    assert errors[-16:].max() < 1e-5 < errors[:-16].min()


@pytest.mark.nightly
@pytest.mark.parametrize("adapter", [[], trained_adapter()], ids=["full", "lora"])
def test_a_layout_changes_no_rounding(checkpoints, adapter):
    glm = [*on_checkpoint(checkpoints["glm5.2"]), *REPLAY, *FP8, *adapter, *megatron(activation_checkpointing="true")]
    layouts = {"tp": megatron(tp=2, ep=2), "pp": megatron(pp=2), "cp": megatron(cp=2, etp=2)}
    (alone,) = updates(1, alone=glm)
    for outcome in updates(2, **{name: glm + layout for name, layout in layouts.items()}):
        assert distance(outcome.logprobs, alone.logprobs) < 1e-4
        assert gradient_error(outcome, alone) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("adapter", [[], trained_adapter()], ids=["full", "lora"])
def test_deep_gemm_trains_as_the_reference_does(checkpoints, adapter):
    glm = [*on_checkpoint(checkpoints["glm4.7-flash"]), *REPLAY, *adapter, "policy.precision=bfloat16"]
    recomputed, in_torch = megatron(activation_checkpointing="true"), megatron(reference_kernels="[fp8]")
    fused, reference, plain = updates(1, "nccl", fused=glm + FP8 + recomputed, torch=glm + FP8 + in_torch, plain=glm)
    assert distance(fused.logprobs, reference.logprobs) < distance(plain.logprobs, reference.logprobs)
    assert gradient_error(fused, reference) < gradient_error(plain, reference) < 0.4
