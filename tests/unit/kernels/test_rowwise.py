"""The kernels that work on one row at a time: permutation, activation, rotation and latent attention's keys."""

from functools import partial

import pytest
import torch

from nemo_rl.kernels import backend
from nemo_rl.kernels.latent_heads import keys_and_values_reference
from nemo_rl.kernels.latent_heads_triton import keys_and_values_fused
from nemo_rl.kernels.permutation import Permutation
from nemo_rl.kernels.rotation import rotate_reference
from nemo_rl.kernels.rotation_triton import rotate_fused
from nemo_rl.kernels.swiglu import swiglu_reference
from nemo_rl.kernels.swiglu_triton import swiglu_fused
from nemo_rl.policy.layers.quantised_weight import matrix_product
from tests.unit.kernels.cases import assert_as_exact_as_torch, generator, gpu, results, seeded


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_experts_without_any_token_get_a_gradient_of_zeros(device):
    shapes = (0, 16), (3, 32, 16)
    x, matrices = (torch.ones(own, device=device, dtype=torch.bfloat16, requires_grad=True) for own in shapes)
    out = matrix_product(x, matrices, torch.zeros(3, dtype=torch.int32, device=device))
    out.sum().backward()
    assert out.shape == (0, 32) and x.grad.shape == x.shape and not matrices.grad.any()


def test_permutation_sorts_by_expert_and_has_exact_gradients():
    torch.manual_seed(0)
    choices = torch.randint(5, (9, 3))
    permutation = Permutation.of(choices, 6)
    assert torch.equal(permutation.counts, choices.flatten().bincount(minlength=6))
    assert torch.equal(choices.flatten()[permutation.order], choices.flatten().sort().values)
    scale, tokens = torch.randn(27, 1).double(), torch.randn(9, 4).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: permutation.unpermute(permutation.permute(x) * scale), tokens)


@seeded
def test_permutation(device, dtype, seed, monkeypatch):
    rng = generator(seed)
    tokens, choices, width = (int(rng.integers(1, most)) for most in (20, 9, 5000))
    permutation = Permutation.of(torch.randint(6, (tokens, choices), device=device), 6)

    def move(fused, direction, rows):
        monkeypatch.setattr(backend, "is_fused", lambda *_: fused)
        return direction(rows)

    for direction, rows in ((permutation.permute, tokens), (permutation.unpermute, tokens * choices)):
        inputs = [torch.randn(rows, width, device=device, dtype=dtype)]
        assert_as_exact_as_torch(partial(move, True, direction), partial(move, False, direction), inputs)


@seeded
@pytest.mark.parametrize("weighted", [False, True])
def test_swiglu(device, dtype, seed, weighted):
    rng = generator(seed)
    rows, size = int(rng.integers(10, 20)), int(rng.integers(1, 5000))
    inputs = [3 * torch.randn(rows, 2 * size, device=device, dtype=dtype), torch.rand(rows, 1, device=device)]
    assert_as_exact_as_torch(swiglu_fused, swiglu_reference, inputs[: 1 + weighted])


@seeded
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotation(device, dtype, seed, interleaved):
    rng = generator(seed)
    rows, heads, pairs = (int(rng.integers(1, most)) for most in (10, 40, 40))
    start, after = (int(size) * (seed != 1) for size in rng.integers(200, size=2))
    angles = 7 * torch.rand(rows, 1, pairs, device=device)
    x = torch.randn(rows, heads + 1, start + 2 * pairs + after, device=device, dtype=dtype)[:, 1:]
    rest = {"cos": angles.cos(), "sin": angles.sin(), "start": start, "interleaved": interleaved}
    assert_as_exact_as_torch(partial(rotate_fused, **rest), partial(rotate_reference, **rest), [x])


@seeded
def test_latent_keys_and_values(device, dtype, seed):
    rng = generator(seed)
    rows, *sizes = (int(rng.integers(1, most)) for most in (10, 30, 200, 70, 300))
    heads, nope, rope, value = (64, 192, 64, 256) if seed == 1 else sizes
    expanded, latents = (torch.randn(rows, *own, device=device, dtype=dtype) for own in ([heads, nope + value], [99]))
    fused, reference = (
        lambda *inputs, own=own: torch.cat(own(*inputs, nope), 2)
        for own in (keys_and_values_fused, keys_and_values_reference)
    )
    assert_as_exact_as_torch(fused, reference, [expanded, latents[:, -rope:]])


@gpu
def test_a_rank_whose_experts_get_no_rows():
    permutation = Permutation.of(torch.zeros(0, 1, dtype=torch.int64, device="cuda"), 4)
    inputs = torch.zeros(0, 32, device="cuda"), torch.zeros(0, 1, device="cuda")
    found = results(lambda x, weights: permutation.unpermute(swiglu_fused(permutation.permute(x), weights)), inputs)
    assert [tensor.shape for tensor in found] == [(0, 16), (0, 32), (0, 1)]
