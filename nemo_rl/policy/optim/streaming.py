"""Streaming offloaded moments through the device: a chunk is updated while the next arrives and the last one leaves."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nemo_rl.policy.compat.optimizer import ParameterSlice

Chunk = tuple[ParameterSlice, slice, list[Tensor]]  # some elements of a slice, and their moments


def chunks_of(moments: dict[ParameterSlice, list[Tensor]], at_once: int) -> list[Chunk]:
    spans = ((part, slice(start, start + at_once)) for part in moments for start in range(0, len(part.span), at_once))
    return [(part, span, [moment.view(-1)[span] for moment in moments[part]]) for part, span in spans]


def streamed(chunks: Sequence[Chunk]) -> Iterator[Chunk]:
    """Gives each chunk with its moments on the device. The host has what the caller made of them once this ends.

    All memory is allocated and freed on the computing stream, which the two copying streams join after every chunk.
    """
    if not chunks:
        return
    device = chunks[0][0].main.device
    module, (inward, outward) = torch.get_device_module(device), _streams(device)
    computing, on_device = module.current_stream(), dict[int, list[Tensor]]()
    for index in range(-1, len(chunks) + 1):
        if index + 1 < len(chunks):
            on_device[index + 1] = [torch.empty_like(moment, device=device) for moment in chunks[index + 1][2]]
            _copy(module, inward, on_device[index + 1], chunks[index + 1][2])
        if index > 0:
            _copy(module, outward, chunks[index - 1][2], on_device[index - 1])
        if index in on_device:
            yield *chunks[index][:2], on_device[index]
        computing.wait_stream(inward)
        computing.wait_stream(outward)
        on_device.pop(index - 1, None)
    module.synchronize()


def _copy(module: Any, stream: Any, targets: list[Tensor], sources: list[Tensor]) -> None:
    stream.wait_stream(module.current_stream())
    with module.stream(stream):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)


@cache
def _streams(device: torch.device) -> tuple[Any, Any]:
    return torch.get_device_module(device).Stream(), torch.get_device_module(device).Stream()
