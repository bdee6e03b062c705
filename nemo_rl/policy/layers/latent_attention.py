"""Multi-head latent attention (MLA), over all earlier keys or over those that an indexer selects."""

from functools import partial

import torch
from torch import Tensor, nn

from nemo_rl.kernels import backend
from nemo_rl.kernels.attention import attend
from nemo_rl.kernels.gather_attention import attend_gathered
from nemo_rl.kernels.indexer_loss import attention_weights
from nemo_rl.kernels.key_mask import KeyMask
from nemo_rl.kernels.latent_heads import keys_and_values
from nemo_rl.kernels.megatron_attention import megatron_kernel
from nemo_rl.kernels.tuning import gathers
from nemo_rl.models.architecture import LatentAttention
from nemo_rl.planning.context import CpComm
from nemo_rl.policy.layers.context_attention import attend_in_context
from nemo_rl.policy.layers.indexer import IndexerLayer
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.tokens import TokenBatch


class LatentAttentionLayer(nn.Module):
    def __init__(
        self,
        shape: LatentAttention,
        hidden: int,
        layer: int,
        mesh: Mesh,
        kernel: str = "triton",
        comm: CpComm = "all_gather",
    ) -> None:
        super().__init__()
        self.shape, self.layer, self.mesh, self._comm = shape, layer, mesh, comm
        self.heads = shape.heads // mesh.tensor.size
        self._scale = shape.softmax_factor * (shape.nope_dim + shape.rope_dim) ** -0.5
        self._megatron = None if kernel == "triton" else megatron_kernel(kernel)
        self.down_proj = Linear(hidden, shape.q_rank + shape.kv_rank + shape.rope_dim)
        self.q_a_layernorm = nn.RMSNorm(shape.q_rank, shape.norm_eps) if shape.q_rank else None
        self.kv_a_layernorm = nn.RMSNorm(shape.kv_rank, shape.norm_eps)
        self.q_b_proj = Linear(shape.q_rank or hidden, self.heads * (shape.nope_dim + shape.rope_dim))
        self.kv_b_proj = Linear(shape.kv_rank, self.heads * (shape.nope_dim + shape.value_dim))
        self.o_proj = Linear(self.heads * shape.value_dim, hidden)
        if shape.indexer and layer in shape.indexer.layers:
            self.indexer = IndexerLayer(shape.indexer, hidden, shape.q_rank, layer, mesh)

    def forward(self, x: Tensor, batch: TokenBatch) -> Tensor:
        shape = self.shape
        q_latent, kv_latent, k_rope = self.down_proj(x).split([shape.q_rank, shape.kv_rank, shape.rope_dim], 1)
        q_latent = self.q_a_layernorm(q_latent) if self.q_a_layernorm else x
        indices = self._select(x, q_latent, batch)

        # Keys are gathered as latents, which are far smaller than their heads, while the queries are projected.
        latents = torch.cat([self.kv_a_layernorm(kv_latent), batch.rotate_shard(k_rope[:, None]).squeeze(1)], 1)
        latents = self.mesh.tensor.all_gather(latents)
        gathering = batch.start_all_keys(latents) if self._comm == "all_gather" else None
        query = self.q_b_proj(self.mesh.tensor.all_gather(q_latent)).unflatten(1, (self.heads, -1))
        query = batch.rotate(query, shape.nope_dim)  # [tokens, heads, nope + rope]

        if gathering:
            latents = gathering.wait()
            if indices is not None:
                self.indexer.learn(x, q_latent, batch, indices, partial(self._weights_at, query, latents))
            out = self.attend(query, latents, self._visible_keys(batch))
        else:
            out = attend_in_context(query, *self._expanded(latents), batch, self._comm, factor=shape.softmax_factor)
        return self.mesh.tensor.reduce_scatter(self.o_proj(out.flatten(1)))

    def attend(self, query: Tensor, latents: Tensor, seen: KeyMask | Tensor) -> Tensor:
        """Returns [tokens, heads, value]. A mask takes MLA's expanded form, and key indices its absorbed form."""
        shape = self.shape
        if isinstance(seen, KeyMask):
            return attend(query, *self._expanded(latents), seen, shape.softmax_factor)
        to_key, to_value = self._up_projections()
        q_nope, q_rope = query.split([shape.nope_dim, shape.rope_dim], 2)
        kernel = self._megatron or attend_gathered
        return _by_head(kernel(_by_head(q_nope, to_key), q_rope, latents, seen, self._scale), to_value.mT)

    def _expanded(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's keys and values."""
        kv_latent, k_rope = latents.split([self.shape.kv_rank, self.shape.rope_dim], 1)
        return keys_and_values(self.kv_b_proj(kv_latent).unflatten(1, (self.heads, -1)), k_rope, self.shape.nope_dim)

    def _up_projections(self) -> tuple[Tensor, ...]:
        """From the latent to keys and to values, each [heads, outputs, latent]."""
        matrices = self.kv_b_proj.matrix().unflatten(0, (self.heads, -1))
        return matrices.split([self.shape.nope_dim, self.shape.value_dim], 1)

    def _select(self, x: Tensor, q_latent: Tensor, batch: TokenBatch) -> Tensor | None:
        """Runs this layer's indexer, if it has one. Returns the selection only if the indexer has a loss on it."""
        indexer = self.shape.indexer
        if not indexer or self.layer not in indexer.layers or self.layer in batch.selections:
            return None  # a recomputed layer finds the selection of its first pass
        is_sparse, learns = batch.longest > indexer.top_k, batch.indexer_loss and self.indexer.is_adapted
        if not (is_sparse or learns):
            batch.selections[self.layer] = batch.mask()  # every key would be selected
            return None
        indices = self.indexer(x, q_latent, batch)
        batch.selections[self.layer] = self.gather_selection(indices, batch) if is_sparse else batch.mask()
        return indices if learns else None

    def _visible_keys(self, batch: TokenBatch) -> KeyMask | Tensor:
        if not (indexer := self.shape.indexer):
            return batch.mask()
        return batch.selections[max(layer for layer in indexer.layers if layer <= self.layer)]

    @torch.no_grad()
    def _weights_at(self, query: Tensor, latents: Tensor, tokens: Tensor, indices: Tensor) -> Tensor:
        """The attention of some tokens to their keys, summed over this rank's heads. No kernel ever holds it whole."""
        q_nope, q_rope = query[tokens].split([self.shape.nope_dim, self.shape.rope_dim], 2)
        absorbed = torch.cat([_by_head(q_nope, self._up_projections()[0]), q_rope], 2)
        return attention_weights(absorbed, latents, indices, self._scale)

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
