import pytest
import torch

from nemo_rl.kernels import backend
from nemo_rl.kernels.fp8 import fp8_product, rounded
from nemo_rl.kernels.permutation import Permutation
from tests.unit.kernels.cases import error, generator, gpu, results

CODES = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def nearest(matrix, rows, columns):
    """Rounds each block by a search of e4m3's values. Random values are never halfway between two."""
    out = torch.empty_like(matrix, dtype=torch.float64)
    for row in range(0, len(matrix), rows):
        for column in range(0, matrix.shape[1], columns):
            block = matrix[(at := (slice(row, row + rows), slice(column, column + columns)))].double()
            scale = 2 ** (block.abs().max().clamp(min=1e-30) / 448).log2().ceil()
            out[at] = CODES[(block.abs()[..., None] / scale - CODES).abs().argmin(2)] * block.sign() * scale
    return out


def test_a_product_and_its_gradients_are_those_of_operands_rounded_in_blocks():
    generator(0)
    x, weight, d_out = torch.randn(140, 136) * torch.rand(140, 1), torch.randn(130, 136), torch.randn(140, 130) * 1e-12
    blocks = nearest(weight, 128, 128)
    expected = nearest(x, 1, 128) @ blocks.T, nearest(d_out, 1, 128) @ blocks
    expected += (nearest(d_out, 128, 1).T @ nearest(x, 128, 1),)
    for actual, exact in zip(results(fp8_product, [x, weight], d_out), expected, strict=True):
        assert error(actual, exact) < 1e-6
    assert 0.01 < error(expected[0], x.double() @ weight.double().T) < 0.05


def test_each_expert_is_a_product_of_its_own_and_router_weights_come_after_the_rounding():
    generator(0)
    x, weight, d_out, factors = torch.randn(384, 32), torch.randn(3, 16, 32), torch.randn(384, 16), torch.rand(384, 1)
    ends = torch.tensor([256, 256, 384], dtype=torch.int32)
    out, d_x, d_weight = results(lambda *both: fp8_product(*both, ends, factors), [x * factors, weight], d_out)
    assert not d_weight[1].any()
    for expert, rows in ((0, slice(256)), (2, slice(256, None))):
        own = results(fp8_product, [(x * factors)[rows], weight[expert]], d_out[rows])
        torch.testing.assert_close(out[rows], fp8_product(x[rows], weight[expert]) * factors[rows])
        torch.testing.assert_close([d_x[rows], d_weight[expert]], own[1:])


@pytest.mark.parametrize("seed", range(4))
def test_an_aligned_permutation_gives_each_expert_whole_blocks_of_its_tokens_and_zeros(seed):
    rng = generator(seed)
    tokens = torch.arange(1.0, 1 + 7 * seed)[:, None]
    choices = torch.tensor(rng.choice([0, 2, 3], (len(tokens), 2)))
    permutation = Permutation.of(choices, 4 + seed % 2).aligned(8)
    assert not (permutation.counts % 8).any()
    for expert, rows in enumerate(permutation.permute(tokens)[:, 0].split(permutation.counts.tolist())):
        own = tokens.expand(-1, 2)[choices == expert].tolist()
        assert rows.tolist() == own + [0] * (len(rows) - len(own))
    assert torch.equal(permutation.spread(tokens.expand(-1, 2)), permutation.permute(tokens))
    assert torch.equal(permutation.unpermute(permutation.permute(tokens)), 2 * tokens)


def test_activations_and_weights_are_rounded_as_vllm_rounds_them():
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape, group_broadcast
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    generator(0)
    matrix = torch.randn(256, 384) * torch.rand(256, 1)
    for shape in (GroupShape(1, 128), GroupShape(128, 128)):
        with torch.compiler.set_stance("force_eager"):
            values, scales = per_block_cast_to_fp8(matrix, list(shape), use_ue8m0=True)
        assert torch.equal(rounded(matrix, *shape), values.float() * group_broadcast(scales, matrix.shape))


@gpu
@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize(("counts", "inputs", "outputs"), [(333, 576, 200), ((256, 0, 640, 128), 192, 320)], ids=str)
def test_deep_gemm_gives_the_references_results(counts, inputs, outputs, summed, monkeypatch):
    generator(0)
    ends = torch.tensor(counts, device="cuda").cumsum(0, dtype=torch.int32) if isinstance(counts, tuple) else None
    tokens, experts = (counts, ()) if ends is None else (sum(counts), (len(counts),))
    shapes = (tokens, inputs), (*experts, outputs, inputs), (tokens, outputs)
    x, weight, d_out = (torch.randn(shape, device="cuda").mul(torch.rand(()) * 9).bfloat16() for shape in shapes)
    factors = None if ends is None else torch.rand(tokens, 1, device="cuda")
    total = torch.ones_like(weight, dtype=torch.float32)
    leaves = x.clone().requires_grad_(), torch.nn.Parameter(weight)
    if summed:
        leaves[1].main_grad = total
    out = fp8_product(*leaves, ends, factors)
    out.backward(d_out)
    monkeypatch.setattr(backend, "references", {"fp8"})
    expected = results(lambda *both: fp8_product(*both, ends, factors), [x, weight], d_out)
    for actual, exact in zip([out, leaves[0].grad, total - 1 if summed else leaves[1].grad], expected, strict=True):
        assert error(actual.detach(), exact.double()) < 4e-3
    assert (leaves[1].grad is None) == summed
