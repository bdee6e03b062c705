"""What policy/exact/kernels.py computes, in plain torch, so that the exact layers run without a GPU."""

import torch
import torch.nn.functional as F

from nemo_rl.policy.layers.rope import Rotation

linear = F.linear


def norm(x, weight, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


norm_of_sum = norm


def rotate(x, positions, rope, context):
    return Rotation.at(positions, rope)(x)


def attend(query, key, value, sequences):
    """As paged attention: a sequence's queries are its last tokens."""
    parts = []
    for own, keys, count in zip(
        query.split(sequences.query_starts.diff().tolist()), sequences.keys, sequences.key_counts.tolist(), strict=True
    ):
        seen = torch.ones(len(own), count, dtype=torch.bool).tril(count - len(own))
        by_head = (tensor.transpose(0, 1) for tensor in (own, key[keys[:count]], value[keys[:count]]))
        parts.append(F.scaled_dot_product_attention(*by_head, seen, enable_gqa=True).transpose(0, 1))
    return torch.cat(parts)


def swiglu(gate_up):
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate) * up


def route(x, weight, bias, shape):
    scores = (x @ weight.T).softmax(1) if bias is None else (x @ weight.T).sigmoid()
    ranking = scores
    if bias is not None:
        grouped = (scores + bias).unflatten(1, (shape.groups, -1))
        places = grouped.topk(2).values.sum(2).argsort(descending=True).argsort()
        ranking = grouped.masked_fill(places[..., None] >= shape.groups_per_token, -torch.inf).flatten(1)
    weights = scores.gather(1, choices := ranking.topk(shape.per_token).indices)
    return choices, weights / weights.sum(1, keepdim=True) if shape.normalize else weights


def experts(x, gate_up, down, weights, choices):
    inner = swiglu(torch.einsum("ti,toi->to", x, gate_up[choices[:, 0]]))
    return torch.einsum("ti,toi->to", inner, down[choices[:, 0]]) * weights


def sum_of_experts(outputs):
    return outputs.sum(1)


def scaled(logits, temperature):
    return logits.float() / temperature


def logprobs(logits, labels):
    return logits.log_softmax(1).gather(1, labels.long()[:, None])[:, 0]
