"""When a block's activations leave and return. test_layouts.py and test_long_context.py compare whole models."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl.policy.layers.activation_offloading import offloaded


class Log(TorchDispatchMode):
    """Block `n` works on `n` rows, by which its operations are known."""

    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if (name := operation.overloadpacket.__name__) in ("copy_", "tanh", "tanh_backward"):
            self.entries.append(f"{name} {len(arguments[0])}")
        return operation(*arguments, **keywords or {})


def through_blocks(x, weight, rows, offloads=True):
    """Each block saves its tanh twice, and the weight."""
    batch, saved = SimpleNamespace(device=x.device, last_offloaded=None), []
    for count in rows:
        with offloaded(batch) if offloads else torch.enable_grad():
            x = x[:count].tanh()
            saved.append(weakref.ref(x.untyped_storage()))
            x = x @ weight.T
    return x, saved


def test_a_block_leaves_during_the_next_and_returns_before_the_next_runs_backward():
    x, weight = torch.randn(3, 8, requires_grad=True), torch.nn.Parameter(torch.randn(8, 8))
    with Log() as log:
        out, saved = through_blocks(x, weight, (3, 2, 1))
    assert log.entries == ["tanh 3", "copy_ 3", "tanh 2", "copy_ 2", "tanh 1", "copy_ 1"]
    assert [storage() is None for storage in saved] == [True, True, False]  # the last copy may still be running
    with Log() as log:
        out.sum().backward()
    assert log.entries == ["copy_ 1", "copy_ 2", "tanh_backward 1", "copy_ 3", "tanh_backward 2", "tanh_backward 3"]


@pytest.mark.parametrize(("device", "rows"), [("cpu", 16), pytest.param("cuda", 1 << 18, marks=pytest.mark.gpu)])
def test_two_micro_batches_in_flight_keep_their_gradients(device, rows):
    """On a GPU the copies take longer than the blocks, so a missing wait would show."""
    inputs, weight = (
        torch.randn(2, rows, 256, device=device),
        torch.nn.Parameter(torch.randn(256, 256, device=device) / 16),
    )

    def gradients(offloads):
        outputs = [through_blocks(x.clone().requires_grad_(), weight, [rows] * 4, offloads)[0] for x in inputs]
        return [torch.autograd.grad(out.square().sum(), weight)[0] for out in outputs]

    assert all(map(torch.equal, gradients(True), gradients(False)))
