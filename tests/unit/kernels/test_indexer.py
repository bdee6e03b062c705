"""The indexer's scores and its one rule for ties."""

import pytest
import torch

from nemo_rl.kernels import backend, indexer, top_k_triton
from nemo_rl.kernels.indexer import highest_reference, index_scores_reference, rounded_to_fp8, select_keys
from nemo_rl.kernels.indexer_triton import index_scores_fused
from nemo_rl.kernels.key_mask import KeyMask
from nemo_rl.kernels.top_k_triton import write_highest
from tests.unit.kernels.cases import context_slice, error, generator, gpu, interpreted, packed_batch, seeded

each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=gpu)]
)


def seen_first(visible, width):
    """Where a row's scores are, when only those of its visible keys are listed."""
    return torch.arange(width, device=visible.device) < visible.sum(1, keepdim=True)


@seeded
def test_index_scores(device, dtype, seed):
    rng = generator(seed)
    heads, dim = (32, 128) if device == "cuda" and seed < 2 else (int(rng.integers(1, 6)), int(rng.integers(4, 40)))
    spans, keys = context_slice(packed_batch(rng, 900 if device == "cuda" else 120, tree=seed != 1), device)
    query, key = (torch.randn(shape, device=device, dtype=dtype) for shape in ((len(spans), heads, dim), (keys, dim)))
    weights, visible = torch.randn(len(spans), heads, device=device), KeyMask.from_spans(spans, keys).dense()
    exact = ((query.double() @ key.double().T).relu() * weights[..., None]).sum(1)
    scores = index_scores_fused(query, key, weights, spans, int(visible.sum(1).max()), 0)
    assert error(scores[seen_first(visible, scores.shape[1])], exact[visible]) < 1e-5
    assert error(index_scores_reference(query, key, weights), exact) < 1e-5


@each_device
@pytest.mark.parametrize("kind", ["distinct", "ties", "neighbours", "extremes"])
def test_the_highest_stay_and_the_earliest_key_wins_a_tie(device, kind, monkeypatch):
    longest, top_k = (9000, 2048) if device == "cuda" else (40, 19)
    if device == "cpu":
        monkeypatch.setattr(top_k_triton, "_BLOCK", 32)
    spans, keys = context_slice(packed_batch(generator(len(kind)), longest), device)
    spans = spans[:: len(spans) // (40 if device == "cuda" else 6)]
    visible = KeyMask.from_spans(spans, keys).dense()
    values = {
        "distinct": torch.randn(10**5),
        "ties": torch.tensor([-1.0, -0.0, 0.0, 2.0]),
        "neighbours": -1 - torch.arange(9) * 2.0**-23,
        "extremes": torch.tensor([-3e38, -3e38, -3e38, -1e-38, 3e38, torch.inf]),
    }[kind]
    scores = values[torch.randint(len(values), visible.shape)].to(device)
    listed = scores.new_full((len(spans), -(-keys // 16) * 16), torch.inf)
    listed[seen_first(visible, listed.shape[1])] = scores[visible]
    indices = spans.new_full((len(spans), top_k), -7)
    write_highest(listed, spans, indices)

    assert torch.equal(indices, highest_reference(scores, visible, top_k))
    for own, sees, chosen in zip(scores.tolist(), visible, indices.tolist(), strict=True):
        best = sorted(sorted(sees.nonzero()[:, 0].tolist(), key=lambda key: (-own[key], key))[:top_k])
        assert chosen == best + [-1] * (top_k - len(best))


@each_device
def test_kernels_and_reference_select_alike_in_any_chunks(device, monkeypatch):
    """Small integers make every score exact, and many equal."""
    batch = packed_batch(generator(0), 3000 if device == "cuda" else 20)
    spans, keys = context_slice(batch, device)
    shapes = (len(spans), 4, 16), (keys, 16), (len(spans), 4)
    inputs = [torch.randint(-2, 3, shape, device=device).float() for shape in shapes]

    def select(fused, at_once):
        monkeypatch.setattr(backend, "is_fused", lambda *_: fused)
        monkeypatch.setattr(indexer, "INDEX_SCORES_AT_ONCE", at_once)
        return select_keys(*inputs, spans, int(batch.positions.max()) + 1, 12)

    expected, some = select(False, 1 << 30), len(spans) * keys // 7
    assert torch.equal((expected >= 0).sum(1), KeyMask.from_spans(spans, keys).dense().sum(1).clamp(max=12))
    assert torch.equal(select(False, some), expected) and torch.equal(select(True, some), expected)


def test_queries_and_keys_are_rounded_to_fp8_at_any_scale():
    vectors = torch.randn(500, 128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 3, 500)[:, None]
    ours = rounded_to_fp8(vectors.clone(), torch.bfloat16).double()
    step = (vectors.double().abs().log2().floor() - 3).exp2()  # e4m3 has 3 bits after the point
    is_normal = vectors.abs() > vectors.abs().amax(1, keepdim=True) / 2**13
    assert torch.equal(ours[is_normal], ((vectors / step).round() * step)[is_normal])
