"""Grouped-query attention (GQA), with optional sliding window, attention sinks, QK norm and output gate."""

import torch
from torch import Tensor, nn

from nemo_rl.models.architecture import Architecture, GroupedAttention
from nemo_rl.planning.context import CpComm
from nemo_rl.policy.layers.context_attention import attend_in_context
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.norms import SpanningNorm, norm_of
from nemo_rl.policy.layers.tokens import TokenBatch


class GroupedAttentionLayer(nn.Module):
    def __init__(
        self, shape: GroupedAttention, model: Architecture, layer: int, mesh: Mesh, comm: CpComm = "all_gather"
    ) -> None:
        super().__init__()
        self.shape, self.mesh, self._comm = shape, mesh, comm
        self._window = model.window_in(layer)
        self._rope = shape.windowed_rope if self._window and shape.windowed_rope else model.rope
        width, kv_width = (heads * shape.head_dim // mesh.tensor.size for heads in (shape.heads, shape.kv_heads))
        self._widths = [width * (1 + shape.gated), kv_width, kv_width]
        self.sinks = nn.Parameter(torch.empty(shape.heads // mesh.tensor.size)) if shape.sinks else None
        self.qkv_proj = Linear(model.hidden_size, sum(self._widths), bias=shape.qkv_bias)
        self.q_norm, self.k_norm = (self._norm(model, heads) for heads in (shape.heads, shape.kv_heads))
        self.o_proj = Linear(width, model.hidden_size)
        if shape.output_bias:
            self.o_proj.bias_of_sum = nn.Parameter(torch.empty(model.hidden_size))

    def _norm(self, model: Architecture, heads: int) -> nn.Module:
        if self.shape.norms_span_heads:
            return SpanningNorm(heads * self.shape.head_dim, model.norm_eps, self.mesh.tensor)
        return norm_of(model, self.shape.head_dim) if self.shape.qk_norm else nn.Identity()

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        shape, tensor = self.shape, self.mesh.tensor
        query, key, value = self.qkv_proj(tensor.all_gather(x)).split(self._widths, 1)
        if shape.norms_span_heads:
            query, key = self.q_norm(query), self.k_norm(key)
        query, gate = query.unflatten(1, (-1, shape.head_dim * (1 + shape.gated))).tensor_split([shape.head_dim], 2)
        key, value = self._local_heads(key), self._local_heads(value)  # [tokens, heads, dim]
        if not shape.norms_span_heads:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = self._rotate(query, batch), self._rotate(key, batch)
        out = self._attend(query, key, value, batch)
        out = tensor.reduce_scatter(self.o_proj((out * gate.sigmoid() if shape.gated else out).flatten(1)))
        return out + self.o_proj.bias_of_sum if shape.output_bias else out  # type: ignore[operator]

    def _rotate(self, x: Tensor, batch: TokenBatch) -> Tensor:
        return batch.rotation(self._rope)(x)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, batch: TokenBatch) -> Tensor:
        return attend_in_context(
            query, key, value, batch, self._comm, self._window, self.shape.softmax_factor, self.sinks
        )

    def _local_heads(self, columns: Tensor) -> Tensor:
        """With fewer key-value heads than tensor ranks, each rank projects a part of its head and gathers the rest."""
        tensor, count = self.mesh.tensor, self.shape.kv_heads
        if count < tensor.size:
            columns = tensor.all_gather(columns.T).chunk(count)[tensor.rank * count // tensor.size].T.contiguous()
        return columns.unflatten(1, (-1, self.shape.head_dim))
