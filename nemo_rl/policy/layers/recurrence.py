"""What recurrent layers share: a causal convolution over a micro-batch's trees, and a scan over their segments.

Both run on this context rank's heads of all tokens. A shared prefix runs once, and its branches continue from it.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.architecture import LinearAttention
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.policy.layers.ulysses import own_heads, to_heads


def as_heads(parts: Sequence[Tensor], shape: LinearAttention) -> list[Tensor]:
    """Queries, keys and values, each from [rows, columns] to [rows, heads, dim]."""
    dims = shape.key_dim, shape.key_dim, shape.value_dim
    return [part.unflatten(1, (-1, dim)) for part, dim in zip(parts, dims, strict=True)]


def convolved(
    parts: Sequence[Tensor], taps: Sequence[Tensor], batch: TokenBatch, has_bias: bool = False
) -> list[Tensor]:
    """Trades tokens for heads, and convolves. A part's `taps` are [kernel, heads, dim], and a bias comes last.

    Each part is convolved while the later ones are still on their way.
    """
    arriving, results = [to_heads(part, batch) for part in parts], []
    for part, all_taps in zip(arriving, taps, strict=True):
        x, own = part.wait(), own_heads(all_taps.movedim(0, 2), batch).flatten(0, 1)
        out = _convolve(x.flatten(1), own[:, :-1] if has_bias else own, batch)
        results.append(F.silu(out + own[:, -1] if has_bias else out).view_as(x))
    return results


def recur(
    kernel: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gates: Sequence[Tensor],
    batch: TokenBatch,
) -> Tensor:
    """Runs the recurrence from a state of zeros. Several value heads may share a query and a key."""
    heads = value.shape[1]
    query, key = (part[:, :, None].expand(-1, -1, heads // key.shape[1], -1).flatten(1, 2) for part in (query, key))
    start = value.new_zeros(heads, key.shape[2], value.shape[2], dtype=torch.float32)
    return _scan(kernel, [query, key, value, *gates], start, batch)


def _convolve(x: Tensor, taps: Tensor, batch: TokenBatch) -> Tensor:
    """Convolves [tokens, channels] with [channels, kernel]. At the start of a segment, it reaches into the parent."""
    padded, total = F.pad(x, (0, 0, 0, 1)), x.float() * taps[:, -1]
    for distance, earlier in enumerate(batch.earlier(taps.shape[1] - 1), start=1):
        total = total.addcmul(padded[earlier], taps[:, -1 - distance])
    return total.to(x.dtype)


def _scan(
    kernel: Callable[..., tuple[Tensor, Tensor]], inputs: Sequence[Tensor], start: Tensor, batch: TokenBatch
) -> Tensor:
    """`kernel(*inputs, states, lengths)` gives some segments' outputs and final states. Sequences begin at `start`."""
    groups, states, outputs = batch.segment_groups, start[None], []
    order = torch.cat([group.tokens for group in groups])  # gathered once, however deep the tree is
    by_group = (tensor[order].split([len(group.tokens) for group in groups]) for tensor in inputs)
    for group, *own in zip(groups, *by_group, strict=True):
        out, last = kernel(*own, states[group.parents], group.lengths)
        states = torch.cat([start[None], last])
        outputs.append(out)
    joined = torch.cat(outputs)
    return torch.empty_like(joined).index_copy(0, order, joined)
