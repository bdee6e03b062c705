"""The indexer, which selects the keys of DeepSeek sparse attention (DSA), and learns from the attention's weights."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from nemo_rl.kernels.indexer import rounded_to_fp8, select_keys
from nemo_rl.kernels.indexer_loss import backward_index_kl
from nemo_rl.kernels.indexer_replay import replay_selections
from nemo_rl.models.architecture import Indexer
from nemo_rl.policy.layers.key_pools import select_pools
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.rope import Rotation
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.records.selections import REPLAYED_KEYS, bits_of_layer

AttentionWeights = Callable[[Tensor, Tensor], Tensor]  # of some tokens on their keys, summed over this rank's heads


class IndexerLayer(nn.Module):
    def __init__(self, shape: Indexer, hidden: int, q_rank: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.shape, self.mesh = shape, mesh
        self._column = sorted(shape.layers).index(layer)
        if shape.pool > 1:
            self.pool_ape = nn.Parameter(torch.empty(shape.pool, shape.head_dim))
            self.pool_gate = nn.Parameter(torch.empty(shape.head_dim, hidden))
        self.wq_b = Linear(q_rank, shape.heads * shape.head_dim)
        self.wk = Linear(hidden, shape.head_dim)
        self.k_norm = nn.LayerNorm(shape.head_dim, eps=1e-6)
        self.weights_proj = Linear(hidden, shape.heads)

    @property
    def is_adapted(self) -> bool:
        return any(linear.adapter for linear in (self.wq_b, self.wk, self.weights_proj))

    @torch.no_grad()
    def forward(self, x: Tensor, q_latent: Tensor, batch: TokenBatch) -> Tensor:
        """Each tensor rank selects for its own shard. Positive scale factors are left out: they change no order."""
        shape, spans = self.shape, self.mesh.tensor.shard(batch.spans)
        query, key, head_weights = self._project(x, q_latent, batch, shape.in_fp8)
        if shape.pool > 1:
            gates = batch.all_keys(self.mesh.tensor.all_gather(F.linear(x, self.pool_gate)))
            return select_pools(query, key, gates, self.pool_ape, head_weights, shape.top_k, batch)
        indices = select_keys(query, key, head_weights, spans, batch.longest, shape.top_k)
        if (selections := batch.micro_batch.replay.selections) is not None:
            tokens, positions = batch.shard_tokens, batch.micro_batch.positions
            padded = np.append(selections, np.full(len(positions) - len(selections), b"", object))
            bits = bits_of_layer(padded[tokens], positions[tokens], self._column)  # an MTP layer has none
            batch.count(dict(zip(REPLAYED_KEYS, replay_selections(indices, batch.tensor(bits), spans), strict=True)))
        return indices

    def learn(
        self, x: Tensor, q_latent: Tensor, batch: TokenBatch, indices: Tensor, weights_at: AttentionWeights
    ) -> None:
        """Adds the gradient of the indexer's loss, at the tokens that have a label. `indices` is `forward`'s result.

        The loss reaches no other weight, so its backward pass runs at once, unseen by recomputation and offloading.
        """
        assert batch.indexer_loss
        tensor, (coefficient, labels) = self.mesh.tensor, batch.indexer_loss
        rows, counts = np.unique(batch.locate(batch.micro_batch.scored)[1], return_counts=True)  # labels share tokens
        own = slice(*rows.searchsorted([tensor.rank * len(x), (tensor.rank + 1) * len(x)]))
        at, in_shard = batch.tensor(rows), batch.tensor(rows[own] - tensor.rank * len(x))
        keys = tensor.all_gather(indices[:, : batch.longest])[at]
        target = F.normalize(tensor.sum(weights_at(at, keys))[own], p=1)
        with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            query, key, head_weights = self._project(x.detach(), q_latent.detach(), batch, in_fp8=False)
            head_weights = head_weights[in_shard] * (self.shape.heads * self.shape.head_dim) ** -0.5
            shares = batch.tensor(counts[own]).float() * (coefficient / labels)
            loss = backward_index_kl(query[in_shard], key, head_weights, keys[own], target, shares)
        batch.count({"indexer_loss": loss / coefficient})

    def _project(self, x: Tensor, q_latent: Tensor, batch: TokenBatch, in_fp8: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The shard's queries, the keys of all tokens, and the shard's weights of the heads."""
        rotate = replace(batch.rotate_shard, interleaved=self.shape.interleaved)
        query, key = self.wq_b(q_latent).unflatten(1, (self.shape.heads, -1)), self.wk(x)[:, None]
        query, key = self._in_fp8(query, key, rotate) if in_fp8 else (rotate(query), rotate(self.k_norm(key)))
        return query, batch.all_keys(self.mesh.tensor.all_gather(key[:, 0])), self.weights_proj(x).float()

    def _in_fp8(self, query: Tensor, key: Tensor, rotate: Rotation) -> tuple[Tensor, Tensor]:
        """Rounds exactly where vLLM does. Any other difference would send some values a whole step of FP8 apart."""
        norm, dtype = self.k_norm, query.dtype
        rotate = replace(rotate, cos=rotate.cos.bfloat16().float(), sin=rotate.sin.bfloat16().float())
        key = F.layer_norm(key.float(), norm.normalized_shape, norm.weight.float(), norm.bias.float(), norm.eps)
        return rounded_to_fp8(rotate(query.float()), dtype), rounded_to_fp8(rotate(key), dtype)
