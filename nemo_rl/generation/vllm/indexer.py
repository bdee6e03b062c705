"""Capturing the keys that vLLM's sparse-attention indexers select.

vLLM returns each token's routed experts as [layers, experts a token], and keeps them right through chunked prefill,
its prefix cache, preemption and rejected drafts. The selections travel as further layers of that array.
"""

import numpy as np

from nemo_rl.errors import RunError
from nemo_rl.models.architecture import Architecture
from nemo_rl.records.replay import Selections
from nemo_rl.records.selections import packed

CAPTURE_ARGUMENTS = {
    "worker_cls": "nemo_rl.generation.vllm.indexer_worker.CapturingWorker",
    "attention_config": {"sparse_mla_shard_q": False},  # each rank would select for only some of the tokens
}


def selections_in(returned: np.ndarray | None, tokens: int, model: Architecture) -> Selections:
    """The selections of the first `tokens` tokens, from what vLLM returns as routed experts."""
    assert model.indexer
    if returned is None or len(returned) < tokens or returned.shape[1] <= model.num_layers:
        raise RunError(f"vLLM returned no selections of its indexer, or too few, for a sequence of {tokens} tokens.")
    indexers = sum(layer < model.num_layers for layer in model.indexer.layers)
    bits = returned[:tokens, model.num_layers :].reshape(tokens, indexers, -1)
    return packed(bits.view(np.uint8), 0, model.indexer.top_k)
