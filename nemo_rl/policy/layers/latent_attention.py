"""Multi-head latent attention, and the indexer that makes it sparse."""

import torch
from torch import Tensor, nn

from nemo_rl.kernels.attention import attend
from nemo_rl.kernels.indexer import select_keys
from nemo_rl.kernels.key_mask import KeyMask
from nemo_rl.models.architecture import Indexer, LatentAttention
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.rows import Rows


class LatentAttentionLayer(nn.Module):
    def __init__(self, shape: LatentAttention, hidden: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.shape, self.layer, self.mesh, self.heads = shape, layer, mesh, shape.heads // mesh.tensor.size
        self.down_proj = Linear(hidden, shape.q_rank + shape.kv_rank + shape.rope_dim)
        self.q_a_layernorm = nn.RMSNorm(shape.q_rank, shape.norm_eps)
        self.kv_a_layernorm = nn.RMSNorm(shape.kv_rank, shape.norm_eps)
        self.q_b_proj = Linear(shape.q_rank, self.heads * (shape.nope_dim + shape.rope_dim))
        self.kv_b_proj = Linear(shape.kv_rank, self.heads * (shape.nope_dim + shape.value_dim))
        self.o_proj = Linear(self.heads * shape.value_dim, hidden)
        if shape.indexer and layer in shape.indexer.layers:
            self.indexer = IndexerLayer(shape.indexer, hidden, shape.q_rank, shape.rope_dim, mesh)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        shape = self.shape
        q_latent, kv_latent, k_rope = self.down_proj(x).split([shape.q_rank, shape.kv_rank, shape.rope_dim], 1)
        q_latent = self.q_a_layernorm(q_latent)
        mask = self._mask(x, q_latent, rows)

        query = self.q_b_proj(self.mesh.tensor.gather(q_latent)).unflatten(1, (self.heads, -1))
        q_nope, q_rope = query.split([shape.nope_dim, shape.rope_dim], 2)
        query = torch.cat([q_nope, rows.rotate(q_rope)], 2)  # [rows, heads, nope + rope]

        # Keys cross ranks as latents, which are far smaller than the heads that they expand to.
        latents = torch.cat([self.kv_a_layernorm(kv_latent), rows.rotate_shard(k_rope[:, None])[:, 0]], 1)
        kv_latent, k_rope = rows.all_keys(self.mesh.tensor.gather(latents)).split([shape.kv_rank, shape.rope_dim], 1)
        k_nope, value = (
            self.kv_b_proj(kv_latent).unflatten(1, (self.heads, -1)).split([shape.nope_dim, shape.value_dim], 2)
        )
        key = torch.cat([k_nope, k_rope[:, None].expand(-1, self.heads, -1)], 2)
        return self.mesh.tensor.scatter_sum(self.o_proj(attend(query, key, value, mask).flatten(1)))

    def _mask(self, x: Tensor, q_latent: Tensor, rows: Rows) -> KeyMask:
        indexer = self.shape.indexer
        if indexer is None or rows.longest <= indexer.top_k:
            return rows.visible  # every key would be selected
        owner = max(layer for layer in indexer.layers if layer <= self.layer)
        if owner not in rows.selections:  # a recomputed layer finds the selection of its first pass
            rows.selections[owner] = self.indexer(x, q_latent, rows)
        return rows.selections[owner]


class IndexerLayer(nn.Module):
    def __init__(self, shape: Indexer, hidden: int, q_rank: int, rope_dim: int, mesh: Mesh) -> None:
        super().__init__()
        self.shape, self.rope_dim, self.mesh = shape, rope_dim, mesh
        self.wq_b = Linear(q_rank, shape.heads * shape.head_dim)
        self.wk = Linear(hidden, shape.head_dim)
        self.k_norm = nn.LayerNorm(shape.head_dim, eps=1e-6)
        self.weights_proj = Linear(hidden, shape.heads)

    @torch.no_grad()
    def forward(self, x: Tensor, q_latent: Tensor, rows: Rows) -> KeyMask:
        """Each tensor rank selects for its own shard. Positive scale factors are left out: they change no order."""
        tensor = self.mesh.tensor
        query, key = self.wq_b(q_latent).unflatten(1, (self.shape.heads, -1)), self.k_norm(self.wk(x))[:, None]
        for vectors in (query, key):
            vectors[..., : self.rope_dim] = rows.rotate_shard(vectors[..., : self.rope_dim])
        visible = KeyMask(tensor.own(rows.visible.words.T).T, rows.visible.keys)
        all_keys = rows.all_keys(tensor.gather(key[:, 0]))
        selected = select_keys(query, all_keys, self.weights_proj(x).float(), visible, self.shape.top_k)
        return KeyMask(tensor.gather(selected.words.T).T.contiguous(), visible.keys)
