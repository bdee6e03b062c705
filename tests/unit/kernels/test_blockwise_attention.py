"""Attention over blocks of keys, and masks that stay as ranges."""

from functools import partial

import numpy as np
import pytest
import torch

from nemo_rl.kernels import backend
from nemo_rl.kernels.attention import attend_reference
from nemo_rl.kernels.blockwise_attention import BlockwiseGradients, BlockwiseOutput
from nemo_rl.kernels.key_mask import KeyMask, SpanMask
from tests.unit.kernels.cases import context_slice, error, generator, gpu, interpreted, packed_batch, results


@pytest.mark.parametrize("seed", range(4))
def test_ranges_give_the_tiles_that_bits_give(seed):
    spans, keys = context_slice(packed_batch(generator(seed), 700), "cpu")
    for block, by_key in ((16, False), (128, False), (64, True)):
        ours, expected = (
            mask.tiles(block, by_key) for mask in (SpanMask(spans, keys), KeyMask.from_spans(spans, keys))
        )
        assert torch.equal(ours.counts, expected.counts) and torch.equal(ours.indices, expected.indices)


@pytest.mark.parametrize(
    ("device", "dtype", "is_fused", "make_mask"),
    [
        ("cpu", torch.float32, False, KeyMask.from_spans),
        pytest.param("cpu", torch.float32, True, SpanMask, marks=interpreted),
        pytest.param("cpu", torch.float32, True, KeyMask.from_spans, marks=[interpreted, pytest.mark.nightly]),
        *(
            pytest.param("cuda", dtype, True, make_mask, marks=gpu)
            for dtype in (torch.float32, torch.bfloat16)
            for make_mask in (KeyMask.from_spans, SpanMask)
        ),
    ],
)
def test_blocks_add_up_to_attention_over_all_keys(device, dtype, is_fused, make_mask, monkeypatch):
    """Many queries see no key of the second block."""
    longest, qk, vo = (900, 192, 128) if device == "cuda" else (40, 24, 8)
    spans = packed_batch(generator(0), longest).visible_spans()
    shapes = (len(spans), 4, qk), (len(spans), 2, qk), (len(spans), 2, vo), (4,), (len(spans), 4, vo)
    *inputs, upstream = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    whole = KeyMask.from_spans(torch.tensor(spans, device=device), len(spans))
    reference = partial(results, lambda q, k, v, sinks: attend_reference(q, k, v, whole, 1.3, sinks), upstream=upstream)
    exact, plain = reference([tensor.double() for tensor in inputs]), reference(inputs)

    monkeypatch.setattr(backend, "is_fused", lambda kernel, _: is_fused and kernel == "attention")
    query, key, value, sinks = inputs
    pairs, third = torch.cat([key, value], 2), len(spans) // 3
    blocks = [np.r_[:third, 2 * third : len(spans)], np.r_[third : 2 * third]]
    masks = [make_mask(torch.tensor(own.searchsorted(spans), device=device).int(), len(own)) for own in blocks]
    output, d_pairs = BlockwiseOutput(query, 1.3, sinks), torch.empty_like(pairs)
    for own, mask in zip(blocks, masks, strict=True):
        output.add(pairs[own], mask)
    out, log_sum = output.result()
    gradients = BlockwiseGradients(upstream, 1.3, query, out, log_sum, sinks)
    for own, mask in zip(blocks, masks, strict=True):
        d_pairs[own] = gradients.add(pairs[own], mask)

    ours = out, gradients.of_query(), *d_pairs.split([qk, vo], 2), gradients.of_sinks()
    for actual, torchs, truth in zip(ours, plain, exact, strict=True):
        assert error(actual, truth) < max(3 * error(torchs, truth), 1e-5)
