"""Short SFT, DPO and reward-model runs in bfloat16 follow the same runs in float32."""

import math

import pytest

from tests.support import one_process
from tests.support.recipes import NEMO_RL, lora, read_metrics, run, series

# Rounding flips a random model's choices of keys and experts, so it is given none to make.
NO_CHOICES = "+policy.hf_config_overrides={index_topk:64,num_experts_per_tok:4}"


def on_a_gpu(*arguments):
    result = run([*NEMO_RL, *arguments, "cluster.gpus_per_node=1"])
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "launch",
    [
        pytest.param(on_a_gpu, id="gpu", marks=pytest.mark.gpu),
        pytest.param(one_process.run, id="cpu", marks=[pytest.mark.slow, pytest.mark.nightly]),
    ],
)
@pytest.mark.parametrize(("algorithm", "adapter"), [("sft", False), ("dpo", False), ("dpo", True), ("rm", False)])
def test_bfloat16_learns_as_float32_does(algorithm, adapter, launch, tmp_path):
    def run_in(precision):
        keys = [f"{algorithm}={{max_num_steps:4,val_batches:1}}", f"policy.precision={precision}", *lora() * adapter]
        keys += [NO_CHOICES, "checkpointing.enabled=false"]
        recipe = f"{algorithm}-glm5.2-tiny-1n0g-megatron"
        launch(*one_process.training(tmp_path / precision, *keys, recipe=recipe))
        return read_metrics(tmp_path / precision)

    rounded, exact = run_in("bfloat16"), run_in("float32")
    assert series(rounded, "train/loss") != series(exact, "train/loss")
    assert series(rounded, "train/loss") == pytest.approx(series(exact, "train/loss"), rel=0.05)
    assert series(rounded, "train/grad_norm")[0] == pytest.approx(series(exact, "train/grad_norm")[0], rel=0.1)
    before, after = series(rounded, "validation/val_loss" if algorithm == "sft" else "validation/loss")
    assert after < before
    if algorithm == "dpo":
        assert series(rounded, "train/preference_loss")[0] == pytest.approx(math.log(2), abs=0.005)
