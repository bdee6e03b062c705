"""Sparse attention's choice of keys. Scores exist for a chunk of rows at a time, and never for each head."""

import torch
from torch import Tensor

from nemo_rl.kernels.key_mask import KeyMask, pack_bits
from nemo_rl.planning.activations import INDEX_SCORES_AT_ONCE


def select_keys(query: Tensor, key: Tensor, head_weights: Tensor, visible: KeyMask, top_k: int) -> KeyMask:
    """`query` is [rows, heads, dim], `key` is [keys, dim] and `head_weights` is [rows, heads]."""
    words = torch.empty_like(visible.words)
    step = max(1, INDEX_SCORES_AT_ONCE // len(key))
    for start in range(0, len(query), step):
        rows = slice(start, start + step)
        scores = _scores(query[rows], key, head_weights[rows], visible.words[:, rows])
        words[:, rows] = pack_bits(keep_highest(scores, visible.dense(rows), top_k))
    return KeyMask(words, visible.keys)


def keep_highest(scores: Tensor, visible: Tensor, top_k: int) -> Tensor:
    """The ReLU makes exact ties. The earliest key wins them, on every device and under any packing."""
    scores = scores.masked_fill(~visible, -torch.inf)
    best = scores.topk(top_k, sorted=False).values
    threshold = best.amin(1, keepdim=True)
    tied = scores == threshold
    places = (best == threshold).sum(1, keepdim=True, dtype=torch.int32)
    return visible & ((scores > threshold) | (tied & (tied.cumsum(1, dtype=torch.int32) <= places)))


def _scores(query: Tensor, key: Tensor, head_weights: Tensor, words: Tensor) -> Tensor:
    if not query.is_cuda:
        return index_scores_reference(query, key, head_weights)

    from nemo_rl.kernels.indexer_triton import index_scores_fused

    return index_scores_fused(query, key, head_weights, words)


def index_scores_reference(query: Tensor, key: Tensor, head_weights: Tensor) -> Tensor:
    scores, key = head_weights.new_zeros(len(query), len(key)), key.to(head_weights.dtype)
    for head in range(query.shape[1]):
        scores.addcmul_((query[:, head].to(key.dtype) @ key.T).relu_(), head_weights[:, head, None])
    return scores
