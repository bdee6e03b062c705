"""From an engine's selections, which are bits by position, to the indices of keys in a micro-batch."""

import torch
from torch import Tensor

from nemo_rl.kernels.key_mask import unpack_bits
from nemo_rl.kernels.tuning import INDEX_SCORES_AT_ONCE


def replay_selections(indices: Tensor, bits: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites `indices`, the result of `select_keys`, for the tokens that have any `bits`, which is [tokens, bytes].

    Returns the number of replayed keys that `indices` lacked, and the number of all replayed keys.
    """
    top_k, is_given = indices.shape[1], bits.any(1, keepdim=True).bool()
    ordinals = torch.arange(1, top_k + 1, dtype=torch.int32, device=indices.device)
    missed = indices.new_zeros((), dtype=torch.int64)
    step = max(1, INDEX_SCORES_AT_ONCE // (64 * bits.shape[1]))  # this needs less memory than the scores did
    for own, octets, bounds, given in zip(*(x.split(step) for x in (indices, bits, spans, is_given)), strict=True):
        counts = unpack_bits(octets).cumsum(1, dtype=torch.int32)
        theirs = _keys_at(torch.searchsorted(counts, ordinals.repeat(len(own), 1), out_int32=True), bounds)
        nearest = own.gather(1, torch.searchsorted(own, theirs).clamp(max=top_k - 1))
        missed += ((nearest != theirs) & given).sum()
        own.copy_(torch.where(given, theirs, own))
    return missed, is_given.sum() * top_k


def _keys_at(positions: Tensor, spans: Tensor) -> Tensor:
    """A token's position `p` is the `p`th key of its ranges."""
    starts, stops = spans[:, ::2], spans[:, 1::2]
    ends = (stops - starts).cumsum(1, dtype=torch.int32)
    ranges = torch.searchsorted(ends, positions, right=True).clamp(max=ends.shape[1] - 1)
    return positions + (stops - ends).gather(1, ranges)
