"""Tensors of more than 2**31 elements. Their last rows must come out as they do alone."""

from functools import partial

import torch

from nemo_rl.kernels.gather_attention_triton import attend_gathered_fused
from nemo_rl.kernels.permutation import Permutation
from nemo_rl.kernels.rotation_triton import rotate_fused
from nemo_rl.kernels.swiglu_triton import swiglu_fused
from tests.unit.kernels.cases import gpu, results

pytestmark = gpu
LAST = slice(-3, None)
random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def assert_last_rows_agree(function, inputs, upstream):
    """`function` takes a slice of the rows, and those rows of the inputs."""
    whole = [tensor[LAST].clone() for tensor in results(partial(function, slice(None)), inputs, upstream)]
    alone = results(partial(function, LAST), [tensor[LAST] for tensor in inputs], upstream[LAST])
    torch.cuda.empty_cache()
    assert all(map(torch.equal, whole, alone))


def test_gathered_attention():
    rows, latents = 67_000, random(500, 576)
    indices, query = torch.randint(500, (rows, 256), device="cuda").int(), random(64, rows, 512).transpose(0, 1)
    assert_last_rows_agree(
        lambda own, *queries: attend_gathered_fused(*queries, latents, indices[own], 0.06),
        [query, random(rows, 64, 64)],
        query,
    )


def test_experts():
    choices, x = torch.randint(32, (70_000, 8), device="cuda"), random(70_000, 4096)

    def experts(own, x):
        permutation = Permutation.of(choices[own], 32)
        return permutation.unpermute(swiglu_fused(permutation.permute(x)))

    assert_last_rows_agree(experts, [x], x[:, :2048])


def test_rotation():
    x, angles = random(132_000, 64, 256), torch.rand(132_000, 1, 32, device="cuda")
    assert_last_rows_agree(lambda own, x: rotate_fused(x, angles[own].cos(), angles[own].sin(), 192, True), [x], x)
