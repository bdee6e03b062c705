"""Grouped-query attention, as in Llama and Qwen."""

import torch
from torch import Tensor, nn

from nemo_rl.kernels.attention import attend
from nemo_rl.models.architecture import GroupedAttention
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.rows import Rows


class GroupedAttentionLayer(nn.Module):
    def __init__(self, shape: GroupedAttention, hidden: int, norm_eps: float, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.head_dim = mesh, shape.head_dim
        self.heads = [count // mesh.tensor.size for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
        self.qkv_proj = Linear(hidden, sum(self.heads) * shape.head_dim, bias=shape.qkv_bias)
        self.q_norm = nn.RMSNorm(shape.head_dim, norm_eps) if shape.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(shape.head_dim, norm_eps) if shape.qk_norm else nn.Identity()
        self.o_proj = Linear(self.heads[0] * shape.head_dim, hidden)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        projected = self.qkv_proj(self.mesh.tensor.gather(x)).unflatten(1, (-1, self.head_dim))
        query, key, value = projected.split(self.heads, 1)  # [rows, heads, dim]
        query, key = rows.rotate(self.q_norm(query)), rows.rotate(self.k_norm(key))
        if self.mesh.context.size > 1:
            key, value = rows.all_keys(torch.cat([key, value], 1)).chunk(2, 1)
        return self.mesh.tensor.scatter_sum(self.o_proj(attend(query, key, value, rows.visible).flatten(1)))
