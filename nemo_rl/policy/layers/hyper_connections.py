"""Manifold-constrained hyper-connections (mHC), which take the place of a block's residual connection."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_rl.models.architecture import HyperConnections
from nemo_rl.policy.layers.tokens import TokenBatch


class HyperConnection(nn.Module):
    def __init__(self, shape: HyperConnections, hidden: int, norm_eps: float) -> None:
        super().__init__()
        self.shape, self._norm_eps = shape, norm_eps
        self._sizes = [shape.streams, shape.streams, shape.streams**2]
        self.fn = nn.Parameter(torch.empty(sum(self._sizes), shape.streams * hidden))
        self.base = nn.Parameter(torch.empty(sum(self._sizes)))
        self.scale = nn.Parameter(torch.empty(len(self._sizes)))

    def forward(self, block: Callable[[Tensor, TokenBatch], Tensor], x: Tensor, batch: TokenBatch) -> Tensor:
        """`x` is [tokens, streams * hidden]. The weights are recomputed, or a float32 copy of it would be kept."""
        read, write, mix = checkpoint(self._weights, x, use_reentrant=False, preserve_rng_state=False)
        streams = x.unflatten(1, (self.shape.streams, -1))
        out = block((read[:, None] @ streams)[:, 0], batch)
        return (mix.mT @ streams).addcmul(write[..., None], out[:, None]).flatten(1)

    def _weights(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """How much the block reads from each stream and writes to it, and [tokens, from stream, to stream]."""
        shape, wide = self.shape, x.float()
        logits = F.linear(F.rms_norm(wide, wide.shape[1:], eps=self._norm_eps), self.fn.float())
        parts = zip(logits.split(self._sizes, 1), self.scale, self.base.split(self._sizes), strict=True)
        read, write, mix = (part * scale + base for part, scale, base in parts)
        mix = mix.unflatten(1, (shape.streams, -1)).softmax(2) + shape.eps
        for step in range(2 * shape.iterations - 1):  # columns and rows in turn
            mix = mix / (mix.sum(1 + step % 2, keepdim=True) + shape.eps)
        return (read.sigmoid() + shape.eps).to(x.dtype), (2 * write.sigmoid()).to(x.dtype), mix.to(x.dtype)
