"""Whole runs with FSDP and with an interleaved pipeline. Each rollout after the first depends on their refits."""

import pytest

from tests.support import one_process
from tests.support.recipes import FSDP, SHORT, SMALL_BUCKETS, megatron, on_checkpoint, train

pytestmark = [pytest.mark.slow, pytest.mark.nightly]
LAYOUTS = {"fsdp": FSDP, "interleaved": megatron(pp=2, vp=2), "overlapped": SMALL_BUCKETS}
TWO_UPDATES = [*SHORT, "policy.train_global_batch_size=16", "loss_fn.reference_policy_kl_penalty=0.1"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_whole_loop_matches_one_rank(checkpoints, tmp_path, layout):
    keys = [*TWO_UPDATES, *on_checkpoint(checkpoints["qwen2"]), *megatron(optimizer="{adam_eps:1e-4}")]
    keys.append("env.letters.reward=nemo_rl.environments.toy.coin_flip")
    ranks = train(tmp_path / "ranks", *keys, "cluster.cpu_ranks=2", *LAYOUTS[layout])
    for ours, expected in zip(ranks, one_process.train(tmp_path / "alone", *keys), strict=True):
        results = {name: value for name, value in expected.items() if name.startswith("train/")}
        results.pop("train/differing_tokens", None)  # it counts differences in the last bit
        assert results["train/grad_norm"] > 0
        assert {name: ours[name] for name in results} == pytest.approx(results, rel=1e-3, abs=1e-5)
