"""Running a recurrence over packed sequences in chunks: in plain torch, or by a kernel of flash-linear-attention."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

CHUNK = 64  # flash-linear-attention's too
_Kernel = Callable[..., tuple[Tensor, Tensor]]


def by_chunks(step: _Kernel, inputs: Sequence[Tensor], states: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """`step` takes a state and a chunk of each input as [heads, tokens, dim], and gives its outputs and next state."""
    by_head, outputs, last = [tensor.to(states.dtype).transpose(0, 1) for tensor in inputs], [], []
    for state, (first, stop) in zip(states, pairwise(accumulate(lengths, initial=0)), strict=True):
        for start in range(first, stop, CHUNK):
            out, state = step(state, *(tensor[:, start : min(start + CHUNK, stop)] for tensor in by_head))
            outputs.append(out)
        last.append(state)
    return torch.cat(outputs, 1).transpose(0, 1), torch.stack(last)


def in_fla(
    kernel: _Kernel, inputs: Sequence[Tensor], states: Tensor, lengths: list[int], **options: Any
) -> tuple[Tensor, Tensor]:
    bounds = bounds_of(lengths)
    out, last = kernel(
        *(tensor[None] for tensor in inputs),
        initial_state=states,
        output_final_state=True,
        cu_seqlens=bounds.pin_memory().to(states.device, non_blocking=True),
        cu_seqlens_cpu=bounds,
        **options,
    )
    return out[0], last


def bounds_of(lengths: list[int]) -> Tensor:
    return torch.tensor(list(accumulate(lengths, initial=0)))
