"""The bytes that sparse attention's indexer works in, for one layer at a time."""

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.kernels.tuning import INDEX_SCORES_AT_ONCE
from nemo_rl.models.architecture import Architecture

_LOSS_CHUNKS = 0.4e9  # bytes, for a chunk of pairs of a query and a key


def selecting_bytes(model: Architecture, config: PolicyConfig, tokens: float) -> float:
    """`tokens` are those of a tensor rank's shard. Replay needs less than the scores did."""
    if not (indexer := model.indexer):
        return 0
    query = config.item_bytes * tokens * indexer.heads * indexer.head_dim
    scores = min(tokens * config.max_total_sequence_length, INDEX_SCORES_AT_ONCE)
    return query + max(query, 4 * scores + 4 * tokens * indexer.top_k)


def indexer_loss_bytes(model: Architecture, config: PolicyConfig, tokens: float, tensor_ranks: int) -> float:
    """`tokens` are those of a context rank."""
    if not (config.megatron_cfg.indexer_loss_coeff and (indexer := model.indexer)):
        return 0
    widths = indexer.heads * indexer.head_dim + model.attention.heads * model.attention.key_value_width
    return _LOSS_CHUNKS + tokens * (2 * config.item_bytes * widths / tensor_ranks + 12 * indexer.top_k)
