"""The indexer's top-k keys for sparse attention (DSA). Scores exist only for a chunk of tokens, summed over heads."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.kernels import backend
from nemo_rl.kernels.key_mask import KeyMask
from nemo_rl.kernels.tuning import INDEX_SCORES_AT_ONCE


def select_keys(query: Tensor, key: Tensor, head_weights: Tensor, spans: Tensor, longest: int, top_k: int) -> Tensor:
    """Returns [tokens, top_k] of int32: each token's keys in ascending order, padded with -1.

    `query` is [tokens, heads, dim], `key` is [keys, dim] and `head_weights` is [tokens, heads]. `spans` has, for each
    token, the starts and stops of the ascending ranges of keys that it sees, which hold at most `longest` keys.
    """
    is_fused = backend.is_fused("indexer", query.device)
    indices = spans.new_empty(len(query), top_k, dtype=torch.int32)
    step = max(1, INDEX_SCORES_AT_ONCE // (longest if is_fused else len(key)))
    for start in range(0, len(query), step):
        rows = slice(start, start + step)
        if is_fused:
            from nemo_rl.kernels.indexer_triton import index_scores_fused
            from nemo_rl.kernels.top_k_triton import write_highest

            scores = index_scores_fused(query[rows], key, head_weights[rows], spans[rows], longest, top_k)
            write_highest(scores, spans[rows], indices[rows])
        else:
            scores = index_scores_reference(query[rows], key, head_weights[rows])
            indices[rows] = highest_reference(scores, KeyMask.from_spans(spans[rows], len(key)).dense(), top_k)
        del scores  # otherwise two chunks of scores would exist at once
    return indices


def rounded_to_fp8(vectors: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to e4m3 with a power-of-two scale a vector, which bfloat16 holds exactly. Overwrites `vectors`."""
    peaks = torch.linalg.vector_norm(vectors, torch.inf, -1, keepdim=True).clamp(min=1e-4)
    scales = (peaks / torch.finfo(torch.float8_e4m3fn).max).log2().ceil().exp2()
    return vectors.div_(scales).to(torch.float8_e4m3fn).to(dtype).mul_(scales.to(dtype))


def index_scores_reference(query: Tensor, key: Tensor, head_weights: Tensor) -> Tensor:
    scores, key = head_weights.new_zeros(len(query), len(key)), key.to(head_weights.dtype)
    for head in range(query.shape[1]):
        scores.addcmul_((query[:, head].to(key.dtype) @ key.T).relu_(), head_weights[:, head, None])
    return scores


def highest_reference(scores: Tensor, visible: Tensor, top_k: int) -> Tensor:
    """The ReLU makes exact ties. The earliest key wins them, on every device and under any packing."""
    keys = scores.shape[1]
    best = scores.masked_fill(~visible, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :top_k]
    best = best.masked_fill(~visible.gather(1, best), keys).sort().values
    return F.pad(best.masked_fill(best == keys, -1), (0, top_k - best.shape[1]), value=-1).int()
