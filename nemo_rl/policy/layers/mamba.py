"""Mamba-2. Context ranks trade tokens for heads, so that each runs whole sequences."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.state_space import state_space
from nemo_rl.models.architecture import LinearAttention
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.recurrence import as_heads, convolved, recur
from nemo_rl.policy.layers.stored_order import StoredOrder
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.policy.layers.ulysses import own_heads, to_heads, to_tokens


class MambaLayer(nn.Module):
    def __init__(self, shape: LinearAttention, hidden: int, norm_eps: float, mesh: Mesh) -> None:
        super().__init__()
        ranks, (keys, _, values) = mesh.tensor.size, shape.widths
        self.shape, self.tensor = shape, mesh.tensor
        self._groups = shape.key_heads // ranks
        self._projected = StoredOrder([values, values, keys, keys, shape.value_heads], mesh.tensor)
        self._convolved = StoredOrder([values, keys, keys], mesh.tensor)
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.empty(shape.value_heads // ranks)) for _ in range(3))
        self.conv1d = nn.Parameter(torch.empty(sum(self._convolved.widths), shape.kernel))
        self.conv1d_bias = nn.Parameter(torch.empty(len(self.conv1d)))
        self.in_proj = Linear(hidden, sum(self._projected.widths))
        self.norm = nn.RMSNorm(values // ranks, norm_eps)
        self.out_proj = Linear(values // ranks, hidden)

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        gate, value, key, query, step = self._projected.by_head(self.in_proj(self.tensor.all_gather(x)), batch)
        step = F.softplus(step.float() + self.dt_bias)
        steps = to_heads(step, batch)
        taps = self._convolved.by_head(torch.cat([self.conv1d.T, self.conv1d_bias[None]]), batch)[::-1]
        parts, taps = as_heads([query, key, value], self.shape), as_heads(taps, self.shape)
        query, key, value = convolved(parts, taps, batch, has_bias=True)
        step, rate, skip = steps.wait(), own_heads(self.A_log, batch).float().exp(), own_heads(self.D, batch)
        scaled = (value * step[..., None]).to(value.dtype)
        out = recur(state_space, query, key, scaled, [-rate * step], batch).addcmul(value, skip[:, None])
        gated = (to_tokens(out, batch).wait().flatten(1) * F.silu(gate)).unflatten(1, (self._groups, -1))
        normed = F.rms_norm(gated, gated.shape[2:], eps=self.norm.eps).flatten(1) * self.norm.weight
        return self.tensor.reduce_scatter(self.out_proj(normed))
