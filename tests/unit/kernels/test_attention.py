"""The mask, and attention under it or over gathered keys."""

from functools import partial

import numpy as np
import pytest
import torch

from nemo_rl.kernels import gather_attention_triton
from nemo_rl.kernels.attention import attend_reference
from nemo_rl.kernels.attention_triton import attend_fused
from nemo_rl.kernels.gather_attention import attend_gathered_reference
from nemo_rl.kernels.gather_attention_triton import attend_gathered_fused
from nemo_rl.kernels.indexer import highest_reference
from nemo_rl.kernels.key_mask import KeyMask, mark_keys, pack_bits
from nemo_rl.kernels.key_mask_triton import pack_indices, pack_spans
from tests.unit.kernels.cases import (
    assert_as_exact_as_torch,
    context_slice,
    generator,
    gpu,
    interpreted,
    packed_batch,
    results,
    seeded,
)


def random_selection(batch, top_k, device):
    spans, keys = context_slice(batch, device)
    visible = KeyMask.from_spans(spans, keys).dense()
    return highest_reference(torch.rand(visible.shape, device=device), visible, top_k), keys


@pytest.mark.parametrize("seed", range(5))
def test_a_row_sees_its_own_past_and_its_ancestors(seed):
    batch = packed_batch(generator(seed), 150)
    mask = KeyMask.from_spans(torch.tensor(batch.visible_spans()), len(batch.tokens))
    expected = np.zeros((len(batch.tokens),) * 2, bool)
    for segment in batch.segments:
        for row in range(segment.start, segment.stop):
            expected[row, segment.start : row + 1] = True
            if segment.parent:
                expected[row] |= expected[segment.parent.stop - 1]
    assert np.array_equal(mask.dense(), expected)
    assert torch.equal(pack_bits(mask.dense()), mask.words)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=gpu)])
def test_spans_and_indices_become_masks(device):
    batch = packed_batch(generator(0), 2000 if device == "cuda" else 100)
    spans, keys = context_slice(batch, device)
    assert torch.equal(pack_spans(spans, keys).cpu(), KeyMask.from_spans(spans.cpu(), keys).words)
    indices, keys = random_selection(batch, 37, device)
    mask = KeyMask(pack_indices(indices, keys), keys)
    assert [row.nonzero()[:, 0].tolist() for row in mask.dense()] == [row[row >= 0].tolist() for row in indices]
    assert torch.equal(mask.words, pack_bits(mark_keys(indices, keys)))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("device", "dtype", "longest", "heads", "kv_heads", "qk", "vo"),
    [
        pytest.param("cpu", torch.float32, 80, 2, 2, 16, 16, marks=interpreted),
        pytest.param("cpu", torch.float32, 80, 4, 2, 24, 8, marks=interpreted),
        pytest.param("cuda", torch.bfloat16, 900, 4, 4, 256, 256, marks=gpu),
        pytest.param("cuda", torch.bfloat16, 900, 8, 2, 128, 128, marks=gpu),
        pytest.param("cuda", torch.bfloat16, 400, 9, 3, 64, 64, marks=gpu),
        pytest.param("cuda", torch.bfloat16, 400, 2, 2, 192, 128, marks=gpu),
        pytest.param("cuda", torch.float32, 200, 2, 2, 256, 256, marks=gpu),
    ],
)
def test_masked_attention(device, dtype, longest, heads, kv_heads, qk, vo, sparse):
    batch = packed_batch(generator(qk), longest)
    if sparse:
        mask = KeyMask.from_indices(*random_selection(batch, 20, device))
    else:
        mask = KeyMask.from_spans(torch.tensor(batch.visible_spans(), device=device), len(batch.tokens))
    shapes = (mask.words.shape[1], heads, qk), (mask.keys, kv_heads, qk), (mask.keys, kv_heads, vo)
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    assert_as_exact_as_torch(partial(attend_fused, mask=mask), partial(attend_reference, mask=mask), inputs)


@seeded
def test_attention_with_sinks_and_another_scale(device, dtype, seed):
    batch = packed_batch(generator(seed), 600 if device == "cuda" else 40)
    mask = KeyMask.from_spans(torch.tensor(batch.visible_spans(), device=device), rows := len(batch.tokens))
    heads = 16 if device == "cuda" else 4
    shapes = (rows, heads, 64), (rows, 2, 64), (rows, 2, 64), (heads,)
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    fused, reference = (
        lambda q, k, v, sinks, own=own: own(q, k, v, mask, 1.4, sinks) for own in (attend_fused, attend_reference)
    )
    assert_as_exact_as_torch(fused, reference, inputs)


def gathered_case(device, dtype, seed):
    """Inputs with the strides that the layer gives them. On a GPU, the first two seeds have GLM-5's widths."""
    rng, is_gpu = generator(seed), device == "cuda"
    heads, dim, rope, top_k = (int(rng.integers(*ends)) for ends in ((1, 80), (9, 40), (2, 20), (10, 22)))
    if is_gpu:
        heads, top_k = (4, 64, 8, heads)[seed], 256 if seed == 1 else 10 * top_k
        dim, rope = (512, 64) if seed < 3 else (dim, rope)
    indices, keys = random_selection(packed_batch(rng, 400 if is_gpu else 20), top_k, device)
    shapes = (heads, len(indices), dim), (len(indices), heads, dim + rope), (keys, dim + rope)
    query, whole, latents = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    return [query.transpose(0, 1), whole[..., dim:], latents], {"indices": indices, "scale": 2 * dim**-0.5}


@seeded
@pytest.mark.slow
def test_gathered_attention(device, dtype, seed, monkeypatch):
    inputs, rest = gathered_case(device, dtype, seed)
    monkeypatch.setattr(gather_attention_triton, "PAIRS_AT_ONCE", rest["indices"].numel() * 2 // 3)
    assert (rest["indices"] < 0).any()
    assert_as_exact_as_torch(partial(attend_gathered_fused, **rest), partial(attend_gathered_reference, **rest), inputs)


@gpu
def test_gathered_attention_repeats_bit_for_bit_and_leaves_out_frozen_latents():
    inputs, rest = gathered_case("cuda", torch.bfloat16, 1)
    first, second = (results(partial(attend_gathered_fused, **rest), inputs) for _ in range(2))
    frozen = results(partial(attend_gathered_fused, latents=inputs[2], **rest), inputs[:2])
    assert all(map(torch.equal, first, second)) and all(map(torch.equal, first, frozen))
