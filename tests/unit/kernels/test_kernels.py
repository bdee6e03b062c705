"""The Triton kernels against float64, in Triton's interpreter and on a GPU."""

import os

import numpy as np
import pytest
import torch

from nemo_rl.data.packing import Packing, pack
from nemo_rl.kernels import indexer
from nemo_rl.kernels.attention import attend_reference
from nemo_rl.kernels.attention_triton import attend_fused
from nemo_rl.kernels.indexer import index_scores_reference, keep_highest, select_keys
from nemo_rl.kernels.indexer_triton import index_scores_fused
from nemo_rl.kernels.key_mask import KeyMask, pack_bits
from nemo_rl.kernels.permutation import Permutation
from tests.support.models import random_samples

interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton compiles for the GPU here")
gpu = pytest.mark.gpu


def packed_mask(seed, longest, device="cpu"):
    ((batch,),) = pack(random_samples(seed, groups=3, longest_prompt=longest), Packing(100_000, None), 1)
    return batch, KeyMask.from_spans(torch.tensor(batch.visible_spans(), device=device), len(batch.tokens))


def error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("seed", range(5))
def test_a_row_sees_its_own_past_and_its_parent(seed):
    batch, mask = packed_mask(seed, 150)
    expected = np.zeros((len(batch.tokens),) * 2, bool)
    for segment in batch.segments:
        for row in range(segment.start, segment.stop):
            expected[row, segment.start : row + 1] = True
            if segment.parent:
                expected[row, segment.parent.start : segment.parent.stop] = True
    assert np.array_equal(mask.dense(), expected)
    assert torch.equal(pack_bits(mask.dense()), mask.words)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("device", "dtype", "longest", "heads", "kv_heads", "qk", "vo"),
    [
        pytest.param("cpu", torch.float32, 120, 2, 2, 16, 16, marks=interpreted),
        pytest.param("cpu", torch.float32, 120, 4, 2, 24, 8, marks=interpreted),
        pytest.param("cuda", torch.bfloat16, 1500, 4, 4, 256, 256, marks=gpu),
        pytest.param("cuda", torch.bfloat16, 1500, 8, 2, 128, 128, marks=gpu),
        pytest.param("cuda", torch.bfloat16, 700, 9, 3, 64, 64, marks=gpu),
        pytest.param("cuda", torch.bfloat16, 700, 2, 2, 192, 128, marks=gpu),
        pytest.param("cuda", torch.float32, 300, 2, 2, 256, 256, marks=gpu),
    ],
)
def test_attention(device, dtype, longest, heads, kv_heads, qk, vo, sparse):
    torch.manual_seed(0)
    _, mask = packed_mask(qk, longest, device)
    visible = mask.dense()
    if sparse:  # and fewer rows than keys, as under context parallelism
        visible = keep_highest(torch.rand(visible.shape, device=device), visible, 20)[7::2]
        mask = KeyMask(pack_bits(visible).contiguous(), mask.keys)
    shapes = [
        (len(visible), heads, qk),
        (mask.keys, kv_heads, qk),
        (mask.keys, kv_heads, vo),
        (len(visible), heads, vo),
    ]
    *inputs, upstream = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)

    def results(function, precision):
        leaves = [tensor.to(precision).requires_grad_() for tensor in inputs]
        out = function(*leaves, mask)
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(precision))]

    exact, plain = results(attend_reference, torch.float64), results(attend_reference, dtype)
    for ours, torchs, truth in zip(results(attend_fused, dtype), plain, exact, strict=True):
        assert error(ours, truth) < max(2 * error(torchs, truth), 1e-5)


@pytest.mark.parametrize(
    ("device", "dtype", "longest", "heads", "dim"),
    [
        pytest.param("cpu", torch.float32, 120, 3, 24, marks=interpreted),
        pytest.param("cuda", torch.bfloat16, 1500, 32, 128, marks=gpu),
    ],
)
def test_index_scores(device, dtype, longest, heads, dim):
    torch.manual_seed(0)
    _, mask = packed_mask(0, longest, device)
    query, key = (torch.randn(mask.keys, *shape, device=device, dtype=dtype) for shape in ((heads, dim), (dim,)))
    weights = torch.randn(mask.keys, heads, device=device)
    exact = torch.einsum(
        "rhk,rh->rk", torch.einsum("rhd,kd->rhk", query.double(), key.double()).relu(), weights.double()
    )
    visible = mask.dense()
    assert error(index_scores_fused(query, key, weights, mask.words)[visible], exact[visible]) < 1e-5
    assert error(index_scores_reference(query, key, weights), exact) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_the_earliest_key_wins_a_tie(device):
    torch.manual_seed(0)
    scores, visible = torch.randint(3, (40, 90)).float(), torch.rand(40, 90) < torch.rand(40, 1)
    kept = keep_highest(scores.to(device), visible.to(device), 10).cpu()
    for row in range(40):
        ranked = sorted(visible[row].nonzero()[:, 0].tolist(), key=lambda key: (-scores[row, key], key))
        assert kept[row].nonzero()[:, 0].tolist() == sorted(ranked[:10])


def test_selection_is_the_same_in_chunks(monkeypatch):
    torch.manual_seed(0)
    _, mask = packed_mask(1, 100)
    inputs = torch.randn(mask.keys, 16, 8), torch.randn(mask.keys, 8), torch.randn(mask.keys, 16)
    at_once = select_keys(*inputs, mask, 12)
    monkeypatch.setattr(indexer, "INDEX_SCORES_AT_ONCE", 7 * mask.keys)
    assert torch.equal(select_keys(*inputs, mask, 12).words, at_once.words)
    assert torch.equal(at_once.dense().sum(1), mask.dense().sum(1).clamp(max=12))


def test_permutation_sorts_by_expert_and_has_exact_gradients():
    torch.manual_seed(0)
    choices = torch.randint(5, (9, 3))
    permutation = Permutation.of(choices, 6)
    assert torch.equal(permutation.counts, choices.flatten().bincount(minlength=6))
    assert torch.equal(choices.flatten()[permutation.order], choices.flatten().sort().values)
    scale, tokens = torch.randn(27, 1).double(), torch.randn(9, 4).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: permutation.collect(permutation.spread(x) * scale), tokens)
