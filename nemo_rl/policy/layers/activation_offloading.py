"""Keeping a block's saved activations on the host between the forward and the backward pass.

A side stream copies one block's while the device computes the next block, and brings them back one block early.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.profiler import record_function

from nemo_rl.policy.layers.streams import SideStream
from nemo_rl.policy.layers.tokens import TokenBatch


@contextmanager
def offloaded(batch: TokenBatch) -> Iterator[None]:
    """Offloads what autograd saves inside. Weights stay on the device."""
    block = _OffloadedBlock(batch.device, batch.last_offloaded)
    with saved_tensors_hooks(block.pack, block.unpack):
        yield
    if block.saved:
        block.start_offload()
        batch.last_offloaded = block


@dataclass(eq=False)
class _Activation:
    values: Tensor  # on the device or on the host


class _OffloadedBlock:
    def __init__(self, device: torch.device, previous: "_OffloadedBlock | None") -> None:
        self._device, self._previous = device, previous
        # Only autograd keeps an activation alive, so each is freed as soon as the backward pass has used it.
        self.saved: weakref.WeakValueDictionary[Any, _Activation] = weakref.WeakValueDictionary()
        self._is_on_host = False

    def pack(self, tensor: Tensor) -> Tensor | _Activation:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if is_weight or tensor.device.type != self._device.type:
            return tensor.detach()
        view = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()  # several operations may save one tensor
        return self.saved.setdefault(view, _Activation(tensor.detach()))

    def unpack(self, packed: Tensor | _Activation) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        self._start_reload()
        _COPIES.finish(of=self)
        if previous := self._previous:
            self._previous = None
            previous._start_reload()
        return packed.values

    def start_offload(self) -> None:
        self._is_on_host = True
        self._move("activation offload", device="cpu", pin_memory=self._device.type == "cuda")

    def _start_reload(self) -> None:
        if self._is_on_host:
            self._is_on_host = False
            self._move("activation reload", device=self._device)

    def _move(self, name: str, **place: Any) -> None:
        _COPIES.finish()
        activations = list(self.saved.values())
        pairs = [(torch.empty_like(saved.values, **place), saved.values) for saved in activations]
        with record_function(name):
            _COPIES.start(self, pairs, SideStream.of(self._device, "activations"))
        for saved, (target, _) in zip(activations, pairs, strict=True):
            saved.values = target


class _Copies:
    """The one block's copies that are under way. Both ends are held until the computing stream has waited for them,
    so the allocator cannot hand their memory to a kernel too early."""

    def __init__(self) -> None:
        self._current: tuple[_OffloadedBlock, list[tuple[Tensor, Tensor]], SideStream] | None = None

    def start(self, block: _OffloadedBlock, pairs: list[tuple[Tensor, Tensor]], stream: SideStream) -> None:
        stream.follow()
        with stream.current():
            for target, source in pairs:
                # With other strides than the target's, torch would copy through pageable memory, and wait.
                target.copy_(source if source.stride() == target.stride() else source.clone(), non_blocking=True)
        self._current = block, pairs, stream

    def finish(self, of: _OffloadedBlock | None = None) -> None:
        if self._current and of in (None, self._current[0]):
            self._current[2].join()
            self._current = None


_COPIES = _Copies()
