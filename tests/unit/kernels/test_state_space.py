import pytest
import torch

from nemo_rl.kernels.state_space import state_space, state_space_reference
from tests.unit.kernels.cases import error, gpu, results
from tests.unit.kernels.test_delta_rule import case, flat


def inputs_on(device, heads, state_size):
    """A head has half as many values as its state has rows, as in Nemotron."""
    query, key, value, log_decay, _, states = case(device, heads, state_size)
    return [query, key, value[..., ::2].contiguous(), log_decay, states[..., ::2].contiguous()]


def token_by_token(query, key, value, log_decay, states, lengths):
    outputs, last = [], []
    for state, rows in zip(states, torch.arange(sum(lengths)).split(lengths), strict=True):
        for row in rows:
            state = state * log_decay[row, :, None, None].exp() + torch.einsum("hk,hv->hkv", key[row], value[row])
            outputs.append(torch.einsum("hk,hkv->hv", query[row], state))
        last.append(state)
    return torch.stack(outputs), torch.stack(last)


def test_chunks_give_what_the_recurrence_does():
    both = (results(flat(own), inputs_on("cpu", 2, 8)) for own in (state_space_reference, token_by_token))
    assert all(error(ours, exact) < 1e-10 for ours, exact in zip(*both, strict=True))


@gpu
@pytest.mark.parametrize(("heads", "state_size"), [(8, 128), (4, 64)])
def test_the_gpus_outputs_and_gradients_are_the_references(heads, state_size):
    inputs = inputs_on("cuda", heads, state_size)
    rounded = [own.to(torch.float32 if index > 2 else torch.bfloat16) for index, own in enumerate(inputs)]
    both = results(flat(state_space), rounded), results(flat(state_space_reference), inputs)
    print(errors := [error(ours, exact) for ours, exact in zip(*both, strict=True)])
    assert all(own < 0.02 for own in errors)
