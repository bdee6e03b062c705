import pytest
import torch
import torch.nn.functional as F

from nemo_rl.kernels.delta_rule import delta_rule, delta_rule_reference
from tests.unit.kernels.cases import error, generator, gpu, results

LENGTHS = [1, 200, 64, 131]


each_decay = pytest.mark.parametrize("by_channel", [False, True], ids=["deltanet", "kda"])


def case(device, heads, dim, by_channel=False):
    generator(0)
    rows = sum(LENGTHS)
    vectors = [torch.randn(rows, heads, dim) for _ in range(3)]
    gates = -F.softplus(torch.randn(rows, heads, *[dim] * by_channel) - 2), torch.rand(rows, heads)
    return [own.bfloat16().to(device, torch.float64) for own in (*vectors, *gates, torch.randn(4, heads, dim, dim))]


def flat(function):
    """The last states have a gradient too, as a shared prompt's does."""
    return lambda *inputs: torch.cat([own.flatten().double() for own in function(*inputs, LENGTHS)])


def token_by_token(query, key, value, log_decay, strength, states, lengths):
    query, key = (own / (own.square().sum(2, keepdim=True) + 1e-6).sqrt() for own in (query, key))
    outputs, last = [], []
    for state, rows in zip(states, torch.arange(sum(lengths)).split(lengths), strict=True):
        for row in rows:
            state = state * torch.atleast_3d(log_decay)[row, :, :, None].exp()
            miss = value[row] - torch.einsum("hk,hkv->hv", key[row], state)
            state = state + torch.einsum("h,hk,hv->hkv", strength[row], key[row], miss)
            outputs.append(torch.einsum("hk,hkv->hv", query[row], state) / key.shape[2] ** 0.5)
        last.append(state)
    return torch.stack(outputs), torch.stack(last)


@each_decay
def test_chunks_give_what_the_recurrence_does(by_channel):
    inputs = case("cpu", 2, 8, by_channel)
    for ours, exact in zip(
        *(results(flat(own), inputs) for own in (delta_rule_reference, token_by_token)), strict=True
    ):
        assert error(ours, exact) < 1e-10


@gpu
@each_decay
@pytest.mark.parametrize(("heads", "dim"), [(8, 128), (4, 64)])
def test_the_gpus_outputs_and_gradients_are_the_references(heads, dim, by_channel):
    """Some versions of Triton get these gradients wrong on Hopper."""
    inputs = case("cuda", heads, dim, by_channel)
    rounded = [own.to(torch.float32 if index in (3, 5) else torch.bfloat16) for index, own in enumerate(inputs)]
    both = results(flat(delta_rule), rounded), results(flat(delta_rule_reference), inputs)
    print(errors := [error(ours, exact) for ours, exact in zip(*both, strict=True)])
    assert all(own < 0.02 for own in errors)
