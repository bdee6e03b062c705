"""The head's terms, whether its logits are kept or computed again."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nemo_rl.kernels import backend
from nemo_rl.kernels.logprobs import logprob_terms
from tests.unit.kernels.cases import assert_as_exact_as_torch, generator, results, seeded


def plain_terms(hidden, weight, columns):
    logits = (hidden @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32)) / 0.7
    is_chosen = torch.arange(len(weight), device=columns.device) == columns[:, None]
    return torch.stack([(logits * is_chosen).sum(1), logits.logsumexp(1)])


def head_case(rows, hidden, vocabulary, device="cpu", dtype=torch.float32):
    """Some columns are another rank's."""
    inputs = [torch.randn(count, hidden, device=device, dtype=dtype) * hidden**-0.2 for count in (rows, vocabulary)]
    return inputs, torch.randint(-vocabulary // 4, vocabulary * 5 // 4, (rows,), device=device)


@seeded
def test_logprob_terms(device, dtype, seed, monkeypatch):
    monkeypatch.setattr(backend, "is_fused", lambda *_: True)
    rng, scale = generator(seed), 16 if device == "cuda" else 1
    rows, hidden, vocabulary = scale * int(rng.integers(9, 24)), scale * 16, int(rng.integers(9000, 12_000))
    inputs, columns = head_case(rows, hidden, vocabulary, device, dtype)
    assert_as_exact_as_torch(
        lambda *pair: logprob_terms(*pair, columns, 0.7, rows * 5000), lambda *pair: plain_terms(*pair, columns), inputs
    )


@pytest.mark.parametrize("rows", [0, 5, 16, 21, 9000])
@pytest.mark.parametrize("trained", [(0, 1), (0,), (1,)])
def test_any_rows_and_any_frozen_input(rows, trained):
    torch.manual_seed(rows)
    inputs, columns = head_case(rows, 16, 300)
    out, *gradients = results(lambda *pair: plain_terms(*pair, columns), inputs)

    def terms(*leaves):
        given = dict(enumerate(inputs)) | dict(zip(trained, leaves, strict=True))
        return logprob_terms(given[0], given[1], columns, 0.7, rows * 70)

    actual = results(terms, [inputs[index] for index in trained])
    torch.testing.assert_close(actual, [out, *(gradients[index] for index in trained)], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("rows", "is_trained", "products"), [(16, True, 3), (32, True, 3.5), (16, False, 2)])
def test_only_logits_that_did_not_fit_are_computed_again(rows, is_trained, products):
    (hidden, weight), columns = head_case(rows, 16, 512)
    with FlopCounterMode(display=False) as counter:
        logprob_terms(hidden.requires_grad_(), weight.requires_grad_(is_trained), columns, 1, 4096).sum().backward()
    assert counter.get_total_flops() == products * 2 * rows * 16 * 512


def test_a_second_backward_pass_is_refused_since_the_logits_are_gone():
    inputs, columns = head_case(8, 16, 50)
    total = logprob_terms(*(tensor.requires_grad_() for tensor in inputs), columns, 1, 100).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
