"""The rate of FLOPs, and traces of several ranks."""

import gzip
import json

import pytest

from nemo_rl.policy.flops import peak_flops, utilisation
from tests.support import one_process
from tests.support.recipes import SHORT, megatron, train


def test_half_of_the_peak_rate_is_an_mfu_of_a_half():
    flops = 4 * 10 * 989e12 / 2  # four H100s for ten seconds
    expected = {"train_tflops_per_gpu": 494.5, "train_fp_utilization": 0.5}
    assert utilisation(flops, 10, 4, 4 * peak_flops("NVIDIA H100 80GB HBM3")) == pytest.approx(expected, rel=1e-3)
    assert utilisation(flops, 10, 4, 0).keys() == {"train_tflops_per_gpu"}


@pytest.mark.nightly
def test_every_rank_leaves_a_trace_and_the_ranks_share_the_flops(tmp_path):
    def flops(row, ranks):
        return row["performance/train_tflops_per_gpu"] * row["timing/train/policy_training"] * ranks

    (alone,) = one_process.train(tmp_path / "alone", "grpo.max_num_steps=1")
    tracing = "logger={trace_steps:[1],trace_all_ranks:true}"
    (shared,) = train(tmp_path, *SHORT, "grpo.max_num_steps=1", tracing, "cluster.cpu_ranks=2", *megatron(tp=2))
    assert flops(shared, 2) == pytest.approx(flops(alone, 1), rel=0.05)
    for rank in (0, 1):
        trace = json.loads(gzip.decompress((tmp_path / f"exp_001/trace_step1/rank{rank}.json.gz").read_bytes()))
        assert "GroupedMmBackward0" in {event["name"] for event in trace["traceEvents"]}
