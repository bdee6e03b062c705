"""The indexer's loss of DeepSeek-V3.2, over each token's selected keys. Keys are gathered for a chunk of tokens.

`indices` is [tokens, slots]: a token's keys, at least one, padded with -1.
"""

import torch
from torch import Tensor

_PAIRS_AT_ONCE = 1 << 16  # of a query and a key; their latents take 150 MB in float32


def _chunks(indices: Tensor) -> list[slice]:
    step = max(1, _PAIRS_AT_ONCE // indices.shape[1])
    return [slice(start, start + step) for start in range(0, len(indices), step)]


def attention_weights(query: Tensor, latents: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Returns [tokens, slots], summed over heads. `query` is [tokens, heads, latent + rope], in MLA's absorbed form."""
    weights = query.new_empty(indices.shape, dtype=torch.float32)
    for rows in _chunks(indices):
        scores = query[rows].float() @ latents[indices[rows]].float().mT * scale
        weights[rows] = scores.masked_fill_(indices[rows, None] < 0, -torch.inf).softmax(2).sum(1)
    return weights


def backward_index_kl(
    query: Tensor, key: Tensor, head_weights: Tensor, indices: Tensor, target: Tensor, shares: Tensor
) -> Tensor:
    """Backpropagates, and returns, the sum over tokens of `shares` times KL(target, softmax of the index scores).

    The first three are as `select_keys` takes them, with every scale factor in `head_weights`.
    """
    inputs = [x for x in (query, key, head_weights) if x.requires_grad]
    of_query, of_weights = torch.zeros_like(query), torch.zeros_like(head_weights)
    keys, total = key.detach().float().requires_grad_(), shares.new_zeros(())
    keys.grad = torch.zeros_like(keys)
    for rows in _chunks(indices):
        queries, weights = (x[rows].detach().float().requires_grad_() for x in (query, head_weights))
        loss = _index_kl(queries, keys[indices[rows]], weights, indices[rows] < 0, target[rows]) @ shares[rows]
        loss.backward()
        assert queries.grad is not None and weights.grad is not None
        of_query[rows], of_weights[rows] = queries.grad, weights.grad
        total += loss.detach()
    # Even without tokens, since the keys' gradient is summed over ranks.
    gradients = {query: of_query, key: keys.grad.to(key.dtype), head_weights: of_weights}
    torch.autograd.backward(inputs, [gradients[x] for x in inputs])
    return total


def _index_kl(query: Tensor, keys: Tensor, head_weights: Tensor, is_empty: Tensor, target: Tensor) -> Tensor:
    scores = (head_weights[:, None] @ (query @ keys.mT).relu())[:, 0]
    logprobs = scores.masked_fill(is_empty, -torch.inf).log_softmax(1).masked_fill(is_empty, 0)
    return (torch.xlogy(target, target) - target * logprobs).sum(1)
