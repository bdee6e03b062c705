"""Gated DeltaNet. A shared prefix runs once, and its branches continue from its final state."""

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
        mixed = F.silu(self._convolve(mixed, batch))
        if self.tensor.size > 1:
            mixed = self.tensor.all_to_all(mixed.T[batch.tensor(self._by_owner)], *self._counts).T
        query, key, value = mixed.split(self._widths, 1)
        repeats = self.shape.value_heads // self.shape.key_heads
        heads = (part.unflatten(1, (-1, 1, self.shape.key_dim)) for part in (query, key))
        query, key = (part.expand(-1, -1, repeats, -1).flatten(1, 2) for part in heads)
        log_decay = -self.A_log.float().exp() * F.softplus(step.float() + self.dt_bias)
        out = self._recur([query, key, value.unflatten(1, (self.heads, -1)), log_decay, beta.sigmoid()], batch)
        return self.tensor.reduce_scatter(self.out_proj(self.norm(out).flatten(1) * F.silu(gate)))

    def _convolve(self, x: Tensor, batch: TokenBatch) -> Tensor:
        """The causal convolution over each token's sequence. At the start of a segment, it reaches into the parent."""
        padded, total = F.pad(x, (0, 0, 0, 1)), x.float() * self.conv1d[:, -1]
        for distance, earlier in enumerate(batch.earlier(self.shape.kernel - 1), start=1):
            total = total.addcmul(padded[earlier], self.conv1d[:, -1 - distance])
        return total.to(x.dtype)

    def _recur(self, inputs: list[Tensor], batch: TokenBatch) -> Tensor:
        states = inputs[3].new_zeros(1, self.heads, self.shape.key_dim, self.shape.value_dim)
        groups, outputs = batch.segment_groups, []
        order = torch.cat([group.tokens for group in groups])  # gathered once, however deep the tree is
        by_group = (tensor[order].split([len(group.tokens) for group in groups]) for tensor in inputs)
        for group, query, key, value, log_decay, beta in zip(groups, *by_group, strict=True):
            out, last = delta_rule(query, key, value, log_decay, beta, states[group.parents], group.lengths)
            states = torch.cat([states[:1], last])
            outputs.append(out)
        return torch.empty_like(inputs[2]).index_copy(0, order, torch.cat(outputs))
