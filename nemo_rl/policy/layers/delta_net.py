"""Gated DeltaNet. A shared prompt runs once, and its responses go on from its last state."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.delta_rule import delta_rule
from nemo_rl.models.architecture import DeltaNet
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.tokens import TokenBatch


class DeltaNetLayer(nn.Module):
    def __init__(self, shape: DeltaNet, hidden: int, norm_eps: float, mesh: Mesh) -> None:
        super().__init__()
        ranks, rank = mesh.tensor.size, mesh.tensor.rank
        self.shape, self.tensor, self.heads = shape, mesh.tensor, shape.value_heads // ranks
        self._widths = [width // ranks for width in shape.widths]
        self.dt_bias, self.A_log = (nn.Parameter(torch.empty(self.heads)) for _ in range(2))
        self.conv1d = nn.Parameter(torch.empty(sum(self._widths), shape.kernel))
        self.in_proj = Linear(hidden, sum(self._widths) + self._widths[2] + 2 * self.heads)
        self.norm = nn.RMSNorm(shape.value_dim, norm_eps)
        self.out_proj = Linear(self._widths[2], hidden)

        # A rank has a run of the stored channels, which are all queries, then keys, then values. It needs its heads'.
        owners = np.concatenate([np.repeat(np.arange(ranks), width) for width in self._widths]).reshape(ranks, -1)
        self._by_owner = owners[rank].argsort(kind="stable")
        self._counts = np.bincount(owners[rank], minlength=ranks).tolist(), (owners == rank).sum(1).tolist()

    def forward(self, x: Tensor, rows: TokenBatch) -> Tensor:
        shape, parts = self.shape, [sum(self._widths), self._widths[2], self.heads, self.heads]
        mixed, gate, strength, step = self.in_proj(self.tensor.gather(x)).split(parts, 1)
        mixed = F.silu(self._convolve(mixed, rows))
        if self.tensor.size > 1:
            mixed = self.tensor.exchange(mixed.T[rows.tensor(self._by_owner)], *self._counts).T
        query, key, value = mixed.split(self._widths, 1)
        repeats = shape.value_heads // shape.key_heads
        query, key = (
            own.unflatten(1, (-1, 1, shape.key_dim)).expand(-1, -1, repeats, -1).flatten(1, 2) for own in (query, key)
        )
        log_decay = -self.A_log.float().exp() * F.softplus(step.float() + self.dt_bias)
        out = self._recur([query, key, value.unflatten(1, (self.heads, -1)), log_decay, strength.sigmoid()], rows)
        return self.tensor.scatter_sum(self.out_proj(self.norm(out).flatten(1) * F.silu(gate)))

    def _convolve(self, x: Tensor, rows: TokenBatch) -> Tensor:
        """Over each row's own past, which at the start of a response is in its prompt."""
        padded, total = F.pad(x, (0, 0, 0, 1)), x.float() * self.conv1d[:, -1]
        for distance, earlier in enumerate(rows.earlier(self.shape.kernel - 1), start=1):
            total = total.addcmul(padded[earlier], self.conv1d[:, -1 - distance])
        return total.to(x.dtype)

    def _recur(self, inputs: list[Tensor], rows: TokenBatch) -> Tensor:
        state = self.heads, self.shape.key_dim, self.shape.value_dim
        states, out = inputs[3].new_zeros(1, *state), torch.zeros_like(inputs[2])
        for wave in rows.waves:
            query, key, value, log_decay, strength = (tensor[wave.rows] for tensor in inputs)
            own, last = delta_rule(query, key, value, log_decay, strength, states[wave.parents], wave.lengths)
            states, out = torch.cat([states[:1], last]), out.index_copy(0, wave.rows, own)
        return out
