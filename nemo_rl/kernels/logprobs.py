"""The two terms of a log-probability, computed for one slice of the vocabulary at a time (chunked cross-entropy).

The weight's gradient needs a buffer of [vocabulary, hidden] in any case. Until the gradient is written, that buffer
caches as many logits as fit, and the backward pass recomputes only the others.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels import backend


def logprob_terms(hidden: Tensor, weight: Tensor, columns: Tensor, temperature: float, at_once: int) -> Tensor:
    """Returns [2, tokens]: each token's logit in `columns`, or 0 if that is out of range, and its log-sum-exp.

    Logits are divided by `temperature` first. A slice has about `at_once` logits.
    """
    return terms_and_logits(hidden, weight, columns, columns.new_empty(2, 0), temperature, at_once)[0]


def terms_and_logits(
    hidden: Tensor, weight: Tensor, columns: Tensor, entries: Tensor, temperature: float, at_once: int
) -> tuple[Tensor, Tensor]:
    """`logprob_terms`, and the logits at `entries`, which are [2, count]: distinct pairs of a token and a column."""
    has_backward = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return _Terms.apply(hidden, weight, columns, entries, temperature, at_once, has_backward)


def terms_reference(logits: Tensor, columns: Tensor, temperature: float) -> Tensor:
    logits, clamped = logits.float() / temperature, columns.clamp(0, logits.shape[1] - 1)
    return torch.stack([logits.gather(1, clamped[:, None])[:, 0] * (clamped == columns), logits.logsumexp(1)])


def gradient_reference(
    logits: Tensor, columns: Tensor, temperature: float, log_sum: Tensor, d_terms: Tensor, out: Tensor
) -> None:
    """`log_sum` is the log-sum-exp over all slices. `out` may be `logits`."""
    clamped, d_terms = columns.clamp(0, logits.shape[1] - 1), d_terms / temperature
    gradient = (logits.float() / temperature).sub_(log_sum[:, None]).exp_().mul_(d_terms[1, :, None])
    out.copy_(gradient.scatter_add_(1, clamped[:, None], (d_terms[0] * (clamped == columns))[:, None]))


def _kernels(device: torch.device) -> tuple[Callable[..., Tensor], Callable[..., None]]:
    if not backend.is_fused("logprobs", device):
        return terms_reference, gradient_reference

    from nemo_rl.kernels.logprobs_triton import gradient_fused, terms_fused

    return terms_fused, gradient_fused


def _aligned(columns: int) -> int:
    return columns - columns % 128 or columns


def _matrix(buffer: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    return buffer[offset : offset + rows * columns].view(rows, columns)


def _places(entries: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Each entry's index in a flat slice, and whether it is in the slice. The others spread out, and do not collide."""
    rows, columns = entries
    return rows * (stop - start) + (columns - start) % (stop - start), (columns >= start) & (columns < stop)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the float32 `total`. Only a GPU gives a float32 product of narrower factors."""
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        columns: Tensor,
        entries: Tensor,
        temperature: float,
        at_once: int,
        has_backward: bool,
    ) -> tuple[Tensor, Tensor]:
        rows, vocabulary = len(hidden), len(weight)
        is_trained = has_backward and weight.requires_grad
        # At this stride, a slice's gradient overwrites no later slice's logits.
        stride = max(rows, weight.shape[1] if is_trained else 1)
        kept = has_backward * (vocabulary if rows <= weight.shape[1] else _aligned(weight.numel() // rows))
        width = min(vocabulary, _aligned(max(1, at_once // max(1, rows))))
        slices = list(pairwise([*range(0, kept, width), *range(kept, vocabulary, width), vocabulary]))
        buffer = weight.new_empty(weight.numel() if is_trained else kept * stride)
        scratch = weight.new_empty(rows * width * (kept < vocabulary))
        parts = []
        picked = hidden.new_zeros(entries.shape[1])
        for start, stop in slices:
            where = (buffer, start * stride) if stop <= kept else (scratch, 0)
            logits = torch.mm(hidden, weight[start:stop].T, out=_matrix(*where, rows, stop - start))
            parts.append(_kernels(hidden.device)[0](logits, columns - start, temperature))
            if len(picked):
                places, is_inside = _places(entries, start, stop)
                picked = logits.view(-1)[places].where(is_inside, picked)
        chosen, log_sums = torch.stack(parts, 1)
        terms = torch.stack([chosen.sum(0), log_sums.logsumexp(0)])
        ctx.save_for_backward(hidden, weight, columns, entries, terms, buffer)
        ctx.layout, ctx.temperature = (slices, width, kept, stride), temperature
        return terms, picked.float() / temperature

    @staticmethod
    def backward(ctx: Any, d_terms: Tensor, d_picked: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, entries, terms, buffer = ctx.saved_tensors
        slices, width, kept, stride = ctx.layout
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        d_weight = buffer.view(weight.shape) if ctx.needs_input_grad[1] else None
        scratch, d_terms = weight.new_empty(len(hidden) * width), d_terms.contiguous()
        d_picked = (d_picked / ctx.temperature).to(weight.dtype)
        for start, stop in slices:
            d_logits = _matrix(scratch, 0, len(hidden), stop - start)
            if stop <= kept:
                logits = _matrix(buffer, start * stride, *d_logits.shape)
            else:
                logits = torch.mm(hidden, weight[start:stop].T, out=d_logits)
            _kernels(hidden.device)[1](logits, columns - start, ctx.temperature, terms[1], d_terms, d_logits)
            if len(d_picked):
                places, is_inside = _places(entries, start, stop)
                d_logits.view(-1).index_add_(0, places, d_picked * is_inside)
            if d_hidden is not None:
                _add_product(d_hidden, d_logits, weight[start:stop])
            if d_weight is not None:
                torch.mm(d_logits.T, hidden, out=d_weight[start:stop])
        return d_hidden, d_weight, None, None, None, None, None
