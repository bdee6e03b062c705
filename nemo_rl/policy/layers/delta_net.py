"""Gated DeltaNet. Context ranks trade tokens for heads, so that each runs whole sequences."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.delta_rule import delta_rule
from nemo_rl.models.architecture import DeltaNet
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.recurrence import convolve, scan
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.policy.layers.ulysses import own_heads, to_heads, to_tokens


class DeltaNetLayer(nn.Module):
    def __init__(self, shape: DeltaNet, hidden: int, norm_eps: float, mesh: Mesh) -> None:
        super().__init__()
        ranks, rank = mesh.tensor.size, mesh.tensor.rank
        self.shape, self.tensor = shape, mesh.tensor
        self.heads = shape.value_heads // ranks
        self._widths = [width // ranks for width in shape.widths]
        self.dt_bias, self.A_log = (nn.Parameter(torch.empty(self.heads)) for _ in range(2))
        self.conv1d = nn.Parameter(torch.empty(sum(self._widths), shape.kernel))
        self.in_proj = Linear(hidden, sum(self._widths) + self._widths[2] + 2 * self.heads)
        self.norm = nn.RMSNorm(shape.value_dim, norm_eps)
        self.out_proj = Linear(self._widths[2], hidden)

        # A rank holds a slice of the stored channels (queries, then keys, then values), but needs those of its heads.
        owners = np.concatenate([np.repeat(np.arange(ranks), width) for width in self._widths]).reshape(ranks, -1)
        self._by_owner = owners[rank].argsort(kind="stable")
        self._counts = np.bincount(owners[rank], minlength=ranks).tolist(), (owners == rank).sum(1).tolist()

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        parts = [sum(self._widths), self._widths[2], self.heads, self.heads]
        mixed, gate, beta, step = self.in_proj(self.tensor.all_gather(x)).split(parts, 1)
        log_decay = -self.A_log.float().exp() * F.softplus(step.float() + self.dt_bias)
        # Each part is convolved while the later ones are still on their way.
        *arriving, decays, betas = (
            to_heads(part, batch) for part in (*self._by_head(mixed, batch), log_decay, beta.sigmoid())
        )
        taps = (own_heads(part.movedim(0, 2), batch) for part in self._by_head(self.conv1d.T, batch))
        query, key, value = (
            F.silu(convolve(part.wait().flatten(1), own.flatten(0, 1), batch)).unflatten(1, own.shape[:2])
            for part, own in zip(arriving, taps, strict=True)
        )
        heads = value.shape[1]
        query, key = (part[:, :, None].expand(-1, -1, heads // key.shape[1], -1).flatten(1, 2) for part in (query, key))
        start = value.new_zeros(heads, self.shape.key_dim, self.shape.value_dim, dtype=torch.float32)
        out = to_tokens(scan(delta_rule, [query, key, value, decays.wait(), betas.wait()], start, batch), batch)
        gate = F.silu(gate)
        return self.tensor.reduce_scatter(self.out_proj(self.norm(out.wait()).flatten(1) * gate))

    def _by_head(self, stored: Tensor, batch: TokenBatch) -> list[Tensor]:
        """From [rows, this tensor rank's stored channels] to its queries, keys and values, each [rows, heads, dim]."""
        if self.tensor.size > 1:
            stored = self.tensor.all_to_all(stored.T[batch.tensor(self._by_owner)], *self._counts).T
        dims = self.shape.key_dim, self.shape.key_dim, self.shape.value_dim
        return [part.unflatten(1, (-1, dim)) for part, dim in zip(stored.split(self._widths, 1), dims, strict=True)]
