"""What recurrent layers share: a causal convolution over a micro-batch's trees, and a scan over their segments.

Their inputs have every token of the micro-batch. A shared prefix runs once, and its branches continue from it.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.policy.layers.tokens import TokenBatch


def convolve(x: Tensor, taps: Tensor, batch: TokenBatch) -> Tensor:
    """Convolves [tokens, channels] with [channels, kernel]. At the start of a segment, it reaches into the parent."""
    padded, total = F.pad(x, (0, 0, 0, 1)), x.float() * taps[:, -1]
    for distance, earlier in enumerate(batch.earlier(taps.shape[1] - 1), start=1):
        total = total.addcmul(padded[earlier], taps[:, -1 - distance])
    return total.to(x.dtype)


def scan(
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
