import pytest
import torch

from nemo_rl.kernels import backend
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.kernels.quantised_triton import dequantise_fused
from tests.unit.kernels.cases import generator, seeded


def random_matrix(form, shape, group, device):
    *rows, columns = shape
    if form == "fp8":
        values = (torch.randn(shape, device=device) * 50).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        values = torch.randint(256, (*rows, columns // 2), dtype=torch.uint8, device=device)
    return QuantisedMatrix(form, values, (torch.rand(*rows, columns // group, device=device) + 0.5) / 64)


@seeded
@pytest.mark.parametrize("form", ["fp8", "int4", "nf4"])
def test_the_kernel_dequantises_as_torch_does(device, dtype, seed, form, monkeypatch):
    rng, group = generator(seed), (4, 128, 32, 64)[seed]
    matrix = random_matrix(form, (3, int(rng.integers(1, 40)), group * int(rng.integers(1, 4))), group, device)
    monkeypatch.setattr(backend, "references", {"quantised"})
    assert torch.equal(dequantise_fused(matrix, dtype), matrix.dequantised(dtype))
