import torch

from nemo_rl.kernels.accumulation_triton import accumulate
from tests.unit.kernels.cases import generator, gpu, seeded


@seeded
def test_the_sum_is_torchs_bit_for_bit_and_loses_no_nan(device, dtype, seed):
    width = int(generator(seed).integers(5000, 9000))
    gradient, buffer = torch.randn(width, 5, device=device, dtype=dtype).T, torch.randn(7, width, device=device)
    gradient[1:4] = 0
    gradient[2, 0], gradient[2, -1] = torch.nan, 1
    expected = buffer.clone()
    expected[1:-1] += gradient
    accumulate(buffer[1:-1], gradient)
    torch.testing.assert_close(buffer, expected, rtol=0, atol=0, equal_nan=True)


@gpu
def test_it_reaches_beyond_32_bit_offsets():
    total = torch.zeros(2**31 + 5, device="cuda")
    accumulate(total, torch.ones_like(total, dtype=torch.bfloat16))
    assert total.min() == total.max() == 1
