"""FP8 training beside FP8 rollouts in vLLM, on one GPU."""

from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import pytest

from tests.support.miniatures import VLLM, miniature
from tests.support.recipes import FLAGSHIP, series, train

pytestmark = pytest.mark.gpu


def test_fp8_training_lowers_the_mismatch_with_fp8_rollouts(tmp_path):
    recipe = miniature(FLAGSHIP, tmp_path, {f"{VLLM}.enforce_eager": True, f"{VLLM}.precision": "fp8"})

    def mismatch(on):
        metrics = train(tmp_path / on, f"policy.megatron_cfg.fp8_cfg.enabled={on}", recipe=recipe)
        assert min(series(metrics, "train/grad_norm")) > 0
        return mean(series(metrics, "train/gen_kl_error"))

    with ThreadPoolExecutor() as pool:
        plain, fp8 = pool.map(mismatch, ("false", "true"))
    assert fp8 < plain
