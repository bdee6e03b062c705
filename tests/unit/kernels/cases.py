"""Seeded shapes for the kernels' tests, which run in Triton's interpreter and on a GPU."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl.data.packing import Packing
from nemo_rl.records.trajectory import Branch, Sample
from tests.support.packing import pack

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
interpreted = pytest.mark.skipif(not IS_INTERPRETED, reason="Triton compiles for the GPU here")
gpu = pytest.mark.gpu
# The interpreter has no bfloat16 arithmetic, so float16 stands for it there.
seeded = pytest.mark.parametrize(
    ("device", "dtype", "seed"),
    [
        pytest.param("cpu", torch.float32, 0, marks=interpreted),
        *(pytest.param("cpu", torch.float16, seed, marks=interpreted) for seed in (1, 2)),
        pytest.param("cuda", torch.float32, 0, marks=gpu),
        *(pytest.param("cuda", torch.bfloat16, seed, marks=gpu) for seed in (1, 2, 3)),
    ],
    ids=str,
)


def generator(seed):
    torch.manual_seed(seed)
    return np.random.default_rng(seed)


def packed_batch(rng, longest, tree=True):
    """Three groups that share prompts: of one token, of any length, and of the longest. The last ends in a tree."""

    def tokens(count):
        return rng.integers(100, size=count, dtype=np.int32)

    prompts = [tokens(count) for count in (1, rng.integers(2, longest), longest)]
    responses = [(prompt, tokens(rng.integers(1, longest // 4))) for prompt in prompts for _ in range(2)]
    samples = [Sample.scoring(*pair) for pair in responses]
    if tree:  # two children with two children each, so that the last sees three ranges of keys
        step = max(1, longest // 16)
        parents = enumerate((1, 0, 4, 4), start=2)
        branches = tuple(Branch(longest + own * step, longest + parent * step - 1) for own, parent in parents)
        samples[-2:] = [replace(Sample.scoring(prompts[-1], tokens(6 * step)), branches=branches)]
    ((batch,),) = pack(samples, Packing(10**6, None), 1)
    assert batch.visible_spans().shape[1] == (6 if tree else 4)
    return batch


def context_slice(batch, device):
    """The spans of an early run of rows and a late one, as one context rank has them, and the number of keys."""
    spans = torch.tensor(batch.visible_spans(), device=device)
    return torch.cat([spans[: len(spans) // 5], spans[-len(spans) // 4 :], spans[spans[:, 1] > 0][-3:]]), len(spans)


def error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


def results(function, inputs, upstream=None):
    """The output and every input's gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    if upstream is None:
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out))]


def assert_as_exact_as_torch(fused, reference, inputs, upstream=None):
    """Against the reference in float64, the kernel errs at most twice as much as the reference does."""
    exact = results(reference, [tensor.double() for tensor in inputs], upstream)
    ours, plain = results(fused, inputs, upstream), results(reference, inputs, upstream)
    for actual, torchs, truth in zip(ours, plain, exact, strict=True):
        assert actual.dtype == torchs.dtype
        assert error(actual, truth) < max(2 * error(torchs, truth), 1e-5)
