"""Gated DeltaNet. Context ranks trade tokens for heads, so that each runs whole sequences."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.delta_rule import delta_rule
from nemo_rl.models.architecture import DeltaNet
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.recurrence import as_heads, convolved, recur
from nemo_rl.policy.layers.stored_order import StoredOrder
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.policy.layers.ulysses import to_heads, to_tokens


class DeltaNetLayer(nn.Module):
    def __init__(self, shape: DeltaNet, hidden: int, norm_eps: float, mesh: Mesh) -> None:
        super().__init__()
        self.shape, self.tensor = shape, mesh.tensor
        self.heads = shape.value_heads // mesh.tensor.size
        self._stored = StoredOrder(shape.widths, mesh.tensor)
        channels, values = sum(self._stored.widths), self._stored.widths[2]
        self.dt_bias, self.A_log = (nn.Parameter(torch.empty(self.heads)) for _ in range(2))
        self.conv1d = nn.Parameter(torch.empty(channels, shape.kernel))
        self.in_proj = Linear(hidden, channels + values + 2 * self.heads)
        self.norm = nn.RMSNorm(shape.value_dim, norm_eps)
        self.out_proj = Linear(values, hidden)

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        *parts, gate, beta, step = self._project(self.tensor.all_gather(x), batch)
        log_decay = -self.A_log.float().exp() * F.softplus(step.float() + self.dt_bias)
        decays, betas = to_heads(log_decay, batch), to_heads(beta.sigmoid(), batch)
        taps = self._stored.by_head(self.conv1d.T, batch)
        query, key, value = convolved(as_heads(parts, self.shape), as_heads(taps, self.shape), batch)
        out = to_tokens(recur(delta_rule, query, key, value, [decays.wait(), betas.wait()], batch), batch)
        gate = F.silu(gate)
        return self.tensor.reduce_scatter(self.out_proj(self.norm(out.wait()).flatten(1) * gate))

    def _project(self, x: Tensor, batch: TokenBatch) -> list[Tensor]:
        """The queries, keys, values, gates, betas and steps of this tensor rank's heads."""
        projected, widths = self.in_proj(x), self._stored.widths
        if not self.shape.by_head:
            mixed, *others = projected.split([sum(widths), widths[2], self.heads, self.heads], 1)
            return [*self._stored.by_head(mixed, batch), *others]
        key_heads = widths[0] // self.shape.key_dim
        wide, narrow = (part.unflatten(1, (key_heads, -1)) for part in projected.tensor_split([-2 * self.heads], 1))
        parts = *wide.split([width // key_heads for width in (*widths, widths[2])], 2), *narrow.chunk(2, 2)
        return [part.flatten(1) for part in parts]
