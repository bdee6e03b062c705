"""The kernels' chunk sizes, and the choice between the two sparse attention kernels.

The memory and time models read them too, so this module imports no torch.
"""

LOGITS_AT_ONCE = 1 << 28
INDEX_SCORES_AT_ONCE = 1 << 26
PAIRS_AT_ONCE = 1 << 20  # (query, key) pairs in the backward pass of gathered attention
MASK_BITS = 1 << 32  # (query, key) pairs beyond which context-parallel attention keeps its mask as ranges of keys


def gathers(heads: int, top_k: int, mean_seen: float, keys: int) -> bool:
    """Whether sparse attention gathers each token's selected keys, or passes over all visible keys under a mask.

    The costs are fitted to an H100 (docs/performance.md). A mask never grows beyond twice the size of the indices.
    """
    return heads * mean_seen > gathering_cost(heads, top_k) or keys > 64 * top_k


def gathering_cost(heads: int, top_k: int) -> float:
    """Gathered attention's time for a query, in units of masked attention's time for one head and one key."""
    return (86 + 0.75 * heads) * top_k
