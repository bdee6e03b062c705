"""Multi-head latent attention (MLA), and the indexer that makes it sparse (DeepSeek sparse attention, DSA)."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels import backend
from nemo_rl.kernels.attention import attend
from nemo_rl.kernels.gather_attention import attend_gathered
from nemo_rl.kernels.indexer import rounded_to_fp8, select_keys
from nemo_rl.kernels.key_mask import KeyMask
from nemo_rl.kernels.latent_heads import keys_and_values
from nemo_rl.kernels.megatron_attention import megatron_kernel
from nemo_rl.kernels.tuning import gathers
from nemo_rl.models.architecture import Indexer, LatentAttention
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.rope import Rotation
from nemo_rl.policy.layers.tokens import TokenBatch


class LatentAttentionLayer(nn.Module):
    def __init__(self, shape: LatentAttention, hidden: int, layer: int, mesh: Mesh, kernel: str = "triton") -> None:
        super().__init__()
        self.shape, self.layer, self.mesh = shape, layer, mesh
        self.heads = shape.heads // mesh.tensor.size
        self._megatron = None if kernel == "triton" else megatron_kernel(kernel)
        self.down_proj = Linear(hidden, shape.q_rank + shape.kv_rank + shape.rope_dim)
        self.q_a_layernorm = nn.RMSNorm(shape.q_rank, shape.norm_eps) if shape.q_rank else None
        self.kv_a_layernorm = nn.RMSNorm(shape.kv_rank, shape.norm_eps)
        self.q_b_proj = Linear(shape.q_rank or hidden, self.heads * (shape.nope_dim + shape.rope_dim))
        self.kv_b_proj = Linear(shape.kv_rank, self.heads * (shape.nope_dim + shape.value_dim))
        self.o_proj = Linear(self.heads * shape.value_dim, hidden)
        if shape.indexer and layer in shape.indexer.layers:
            self.indexer = IndexerLayer(shape.indexer, hidden, shape.q_rank, mesh)

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        shape = self.shape
        q_latent, kv_latent, k_rope = self.down_proj(x).split([shape.q_rank, shape.kv_rank, shape.rope_dim], 1)
        q_latent = self.q_a_layernorm(q_latent) if self.q_a_layernorm else x
        seen = self._visible_keys(x, q_latent, batch)

        query = self.q_b_proj(self.mesh.tensor.all_gather(q_latent)).unflatten(1, (self.heads, -1))
        query = batch.rotate(query, shape.nope_dim)  # [tokens, heads, nope + rope]

        # Keys cross ranks as latents, which are far smaller than the heads that they expand to.
        latents = torch.cat([self.kv_a_layernorm(kv_latent), batch.rotate_shard(k_rope[:, None]).squeeze(1)], 1)
        latents = batch.all_keys(self.mesh.tensor.all_gather(latents))
        return self.mesh.tensor.reduce_scatter(self.o_proj(self.attend(query, latents, seen).flatten(1)))

    def attend(self, query: Tensor, latents: Tensor, seen: KeyMask | Tensor) -> Tensor:
        """Returns [tokens, heads, value]. A mask takes MLA's expanded form, and key indices its absorbed form."""
        shape = self.shape
        if isinstance(seen, KeyMask):
            kv_latent, k_rope = latents.split([shape.kv_rank, shape.rope_dim], 1)
            expanded = self.kv_b_proj(kv_latent).unflatten(1, (self.heads, -1))
            return attend(query, *keys_and_values(expanded, k_rope, shape.nope_dim), seen, shape.softmax_factor)
        up_projections = self.kv_b_proj.matrix().unflatten(0, (self.heads, -1))
        to_key, to_value = up_projections.split([shape.nope_dim, shape.value_dim], 1)
        q_nope, q_rope = query.split([shape.nope_dim, shape.rope_dim], 2)
        scale = shape.softmax_factor * query.shape[2] ** -0.5
        kernel = self._megatron or attend_gathered
        return _by_head(kernel(_by_head(q_nope, to_key), q_rope, latents, seen, scale), to_value.mT)

    def _visible_keys(self, x: Tensor, q_latent: Tensor, batch: TokenBatch) -> KeyMask | Tensor:
        indexer = self.shape.indexer
        if indexer is None or batch.longest <= indexer.top_k:
            return batch.mask()  # every key would be selected
        indexer_layer = max(layer for layer in indexer.layers if layer <= self.layer)
        if indexer_layer not in batch.selections:  # a recomputed layer finds the selection of its first pass
            batch.selections[indexer_layer] = self.gather_selection(self.indexer(x, q_latent, batch), batch)
        return batch.selections[indexer_layer]

    def gather_selection(self, indices: Tensor, batch: TokenBatch) -> KeyMask | Tensor:
        """Gathers all tensor ranks' selected keys, as indices or as a mask, whichever has the faster kernel."""
        gather, keys = self.mesh.tensor.all_gather, len(batch.micro_batch.tokens)
        is_fused = backend.is_fused("attention", indices.device)
        if self._megatron or (is_fused and gathers(self.heads, indices.shape[1], batch.mean_seen, keys)):
            return gather(indices)
        return KeyMask(gather(KeyMask.from_indices(indices, keys).words.T).T.contiguous(), keys)


def _by_head(vectors: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, inputs] times [heads, inputs, outputs]."""
    return torch.bmm(vectors.transpose(0, 1), matrices).transpose(0, 1)


class IndexerLayer(nn.Module):
    def __init__(self, shape: Indexer, hidden: int, q_rank: int, mesh: Mesh) -> None:
        super().__init__()
        self.shape, self.mesh = shape, mesh
        self.wq_b = Linear(q_rank, shape.heads * shape.head_dim)
        self.wk = Linear(hidden, shape.head_dim)
        self.k_norm = nn.LayerNorm(shape.head_dim, eps=1e-6)
        self.weights_proj = Linear(hidden, shape.heads)

    @torch.no_grad()
    def forward(self, x: Tensor, q_latent: Tensor, batch: TokenBatch) -> Tensor:
        """Each tensor rank selects for its own shard. Positive scale factors are left out: they change no order."""
        tensor, weights = self.mesh.tensor, self.weights_proj(x).float()
        rotate = replace(batch.rotate_shard, interleaved=self.shape.interleaved)
        query, key = self.wq_b(q_latent).unflatten(1, (self.shape.heads, -1)), self.wk(x)[:, None]
        if self.shape.in_fp8:
            query, key = self._in_fp8(query, key, rotate)
        else:
            query, key = rotate(query), rotate(self.k_norm(key))
        key = batch.all_keys(tensor.all_gather(key[:, 0]))
        return select_keys(query, key, weights, tensor.shard(batch.spans), batch.longest, self.shape.top_k)

    def _in_fp8(self, query: Tensor, key: Tensor, rotate: Rotation) -> tuple[Tensor, Tensor]:
        """Rounds exactly where vLLM does. Any other difference would send some values a whole step of FP8 apart."""
        norm, dtype = self.k_norm, query.dtype
        rotate = replace(rotate, cos=rotate.cos.bfloat16().float(), sin=rotate.sin.bfloat16().float())
        key = F.layer_norm(key.float(), norm.normalized_shape, norm.weight.float(), norm.bias.float(), norm.eps)
        return rounded_to_fp8(rotate(query.float()), dtype), rounded_to_fp8(rotate(key), dtype)
