"""Kimi Delta Attention (KDA). Context ranks trade tokens for heads, so that each runs whole sequences."""

import torch
from torch import Tensor, nn

from nemo_rl.kernels.delta_rule import delta_rule
from nemo_rl.models.architecture import KimiDelta
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.recurrence import as_heads, convolved, recur
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.policy.layers.ulysses import own_heads, to_heads, to_tokens


class KimiDeltaLayer(nn.Module):
    def __init__(self, shape: KimiDelta, hidden: int, norm_eps: float, mesh: Mesh) -> None:
        super().__init__()
        self.shape, self.tensor = shape, mesh.tensor
        heads = shape.value_heads // mesh.tensor.size
        self._width = width = heads * shape.key_dim
        self.dt_bias, self.A_log = nn.Parameter(torch.empty(width)), nn.Parameter(torch.empty(heads))
        self.conv1d = nn.Parameter(torch.empty(3 * width, shape.kernel))
        self.in_proj = Linear(hidden, 3 * width + heads)
        self.down_proj = Linear(hidden, 2 * shape.key_dim)
        self.f_b_proj, self.g_b_proj = Linear(shape.key_dim, width), Linear(shape.key_dim, width)
        self.o_norm = nn.RMSNorm(shape.value_dim, norm_eps)
        self.o_proj = Linear(width, hidden)

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        shape, gather = self.shape, self.tensor.all_gather
        *parts, beta = self.in_proj(gather(x)).split(self._width, 1)
        forget, gate = gather(self.down_proj(x)).chunk(2, 1)
        forgets = to_heads(self.f_b_proj(forget).unflatten(1, (-1, shape.key_dim)), batch)
        betas = to_heads(beta.sigmoid(), batch)
        query, key, value = convolved(as_heads(parts, shape), as_heads(self.conv1d.T.chunk(3, 1), shape), batch)
        bias, rate = own_heads(self.dt_bias.view(-1, shape.key_dim), batch), own_heads(self.A_log, batch).float().exp()
        log_decay = shape.lowest_log_decay * (rate[:, None] * (forgets.wait().float() + bias)).sigmoid()
        out = to_tokens(recur(delta_rule, query, key, value, [log_decay, betas.wait()], batch), batch)
        gate = self.g_b_proj(gate).sigmoid()
        return self.tensor.reduce_scatter(self.o_proj(self.o_norm(out.wait()).flatten(1) * gate))
