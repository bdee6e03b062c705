"""An indexer that scores pools of neighbouring keys, as in GLM-5.3-Flash.

A sequence's tokens form pools from its start. In a tree, a pool belongs to its last token, since branches that part
within it each finish it in their own way.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels.indexer import select_keys
from nemo_rl.kernels.key_mask import TILE
from nemo_rl.policy.layers.tokens import TokenBatch


def select_pools(
    query: Tensor, key: Tensor, gates: Tensor, offsets: Tensor, head_weights: Tensor, top_k: int, batch: TokenBatch
) -> Tensor:
    """Returns the shard's keys as `select_keys` does: those of the best pools, and of the token's unfinished one.

    `key` and `gates` are [all tokens, dim]. `offsets` is [pool, dim], and is added to the gates by place in the pool.
    """
    size, positions, shard = len(offsets), batch.micro_batch.positions, batch.shard_tokens
    previous, recent = np.append(batch.micro_batch.previous_tokens(), -1), [np.arange(len(positions))]
    for _ in range(size - 1):
        recent.append(previous[recent[-1]])
    windows = np.stack(recent[::-1], 1).astype(np.int32)  # [tokens, pool]: each token, after those before it
    ends = np.flatnonzero(positions % size == size - 1)
    members = batch.tensor(windows[ends])
    shares = (gates[members].float() + offsets).softmax(1).to(key.dtype)
    spans = batch.tensor(ends.searchsorted(batch.micro_batch.visible_spans()[shard]).astype(np.int32))
    pools = select_keys(
        query, (shares * key[members]).sum(1), head_weights, spans, batch.longest // size, top_k // size
    )

    chosen = F.pad(members, (0, 0, 0, 1), value=-1)[pools].flatten(1)
    unfinished = (positions[shard, None] + 1) % size
    tail = batch.tensor(np.where(np.arange(size) >= size - unfinished, windows[shard], -1))
    indices = F.pad(torch.cat([chosen, tail], 1), (0, -(top_k + size) % TILE), value=-1)
    return indices.gather(1, (indices < 0).argsort(dim=1, stable=True))  # the empty slots go last
