"""The layer and its parts, each against its peers on the same random inputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from glm5.layers import DEVICE, Layers
from glm5.measure import Comparison, Work, backward_of
from megatron.core.transformer.experimental_attention_variant.ops import tilelang_dsa
from torch import Tensor, nn

from nemo_rl.kernels.indexer import select_keys
from nemo_rl.kernels.key_mask import KeyMask
from nemo_rl.policy.layers.head import label_logprobs
from nemo_rl.policy.layers.latent_attention import LatentAttentionLayer
from nemo_rl.policy.layers.mesh import Axis, Mesh
from nemo_rl.records.sampling import Sampling

VOCABULARY = 154_880


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def layer(layers: Layers, megatron: nn.Module, tokens: int) -> Comparison:
    x, upstream = random(2, tokens, layers.shape.hidden_size)

    def work(module: nn.Module, function: Callable[[Tensor], Tensor]) -> Work:
        return backward_of(function, [x], list(module.parameters()), upstream)

    def transformers(experts: str, x: Tensor) -> Tensor:
        if layers.transformers.config._experts_implementation != experts:
            layers.transformers.set_experts_implementation(experts)
        return layers.transformers(inputs_embeds=x[None], use_cache=False)[0].squeeze(0)

    peers = {
        "Megatron with TileLang": work(megatron, lambda x: megatron(x[:, None], attention_mask=None)[0].squeeze(1))
    }
    for experts in ("grouped_mm", "eager"):
        peers[f"transformers, {experts}"] = work(layers.transformers, partial(transformers, experts))
    ours = work(layers.ours, lambda x: layers.ours.transform(x, layers.batch(tokens)))
    return Comparison("One layer", tokens, 1.7, ours, peers, residuals=[x, upstream])


def experts(layers: Layers, megatron: nn.Module, tokens: int) -> Comparison:
    (x, upstream), batch = random(2, tokens, layers.shape.hidden_size), layers.batch(tokens)
    ours = backward_of(lambda x: layers.ours.mlp(x, batch), [x], list(layers.ours.mlp.parameters()), upstream)
    peer = backward_of(lambda x: megatron.mlp(x[:, None])[0].squeeze(1), [x], list(megatron.mlp.parameters()), upstream)
    return Comparison("MoE block", tokens, 1.3, ours, {"Megatron": peer})


def indexer(layers: Layers, tokens: int) -> Comparison:
    shape, spans = layers.shape.indexer, layers.batch(tokens).spans
    query, key, weights = (
        random(tokens, shape.heads, shape.head_dim),
        random(tokens, shape.head_dim),
        random(tokens, shape.heads),
    )
    batched, (starts, stops) = (query[:, None], key[:, None], weights[:, None]), spans[:, 2:].T.contiguous()

    def unshared(ours: Tensor, theirs: Tensor) -> float:
        ours, theirs = (KeyMask.from_indices(indices, tokens).dense() for indices in (ours, theirs))
        return float((ours != theirs).sum() / ours.sum())

    return Comparison(
        "Indexer and top-k",
        tokens,
        4,
        lambda: [select_keys(query, key, weights.float(), spans, tokens, shape.top_k)],
        {"TileLang": lambda: tilelang_dsa.run_fused_qk_topk(*batched, shape.top_k, starts, stops, 8192).unbind()},
        unshared,
        most_error=1e-4,
    )


def attention(layers: Layers, heads: int, tokens: int, target: float | None) -> Comparison:
    """From queries, latents and indices to each head's output, so both sides apply `kv_b_proj`.

    With no target, our gather kernel meets our masked one.
    """
    shape, batch = replace(layers.shape.attention, heads=heads), layers.batch(tokens)
    with torch.device("meta"):
        module = LatentAttentionLayer(shape, layers.shape.hidden_size, 0, Mesh())
    weight = module.kv_b_proj.weight = nn.Parameter(random(*module.kv_b_proj.weight.shape) * shape.kv_rank**-0.5)
    (indices,), width = indexer(layers, tokens).ours(), shape.nope_dim + shape.rope_dim
    inputs = random(tokens, heads, width), random(tokens, shape.kv_rank + shape.rope_dim)
    work = partial(backward_of, inputs=inputs, weights=[weight], upstream=random(tokens, heads, shape.value_dim))

    def tilelang(query: Tensor, latents: Tensor) -> Tensor:
        to_key, to_value = weight.unflatten(0, (heads, -1)).split([shape.nope_dim, shape.value_dim], 1)
        q_nope, q_rope = query.split([shape.nope_dim, shape.rope_dim], 2)
        absorbed = torch.cat([torch.einsum("thd,hdc->thc", q_nope, to_key), q_rope], 2)
        out = tilelang_dsa.run_fused_absorbed_sparse_attention(
            absorbed[:, None], latents[:, None, None], indices[None], width**-0.5, shape.kv_rank
        )
        return torch.einsum("thc,hdc->thd", out.squeeze(1), to_value)

    if target is None:
        masked = work(lambda *pair: module.attend(*pair, KeyMask.from_indices(indices, tokens)))
        return Comparison(
            f"Gathering, {heads} heads", tokens, None, work(partial(module.attend, seen=indices)), {"Our mask": masked}
        )
    ours = work(lambda *pair: module.attend(*pair, module.gather_selection(indices, batch)))
    return Comparison(f"Sparse attention, {heads} heads", tokens, target, ours, {"TileLang": work(tilelang)})


def head(layers: Layers, tokens: int) -> Comparison:
    hidden, targets = layers.shape.hidden_size, torch.randint(VOCABULARY, (tokens,), device=DEVICE)
    inputs = random(tokens, hidden), random(VOCABULARY, hidden) * 0.02
    work = partial(backward_of, inputs=inputs, weights=[], upstream=random(tokens).float())
    ours = work(lambda *pair: label_logprobs(*pair, targets, Sampling(), Axis(), None)[:, 0])
    plain = work(lambda x, weight: (x @ weight.T).float().log_softmax(1).gather(1, targets[:, None])[:, 0])
    return Comparison("Log-probabilities", tokens, 1, ours, {"The plain head": plain})


def comparisons(part: str, layers: Layers, megatron: nn.Module) -> Iterator[Comparison]:
    """One at a time, since each holds its inputs."""
    match part:
        case "layer":
            yield from (layer(layers, megatron, tokens) for tokens in (2048, 8192, 16_384, 65_536))
        case "attention":
            cases = (64, 8192, 2), (64, 16_384, 1.7), (64, 65_536, 1.5), (8, 8192, 4), (8, 16_384, 2.5)
            yield from (attention(layers, *case) for case in cases)
        case "indexer":
            yield from (indexer(layers, tokens) for tokens in (16_384, 65_536))
        case "experts":
            yield experts(layers, megatron, 8192)
        case "head":
            yield head(layers, 8192)
        case "choice":
            yield from (attention(layers, *case, None) for case in ((64, 8192), (64, 16_384), (8, 16_384), (8, 65_536)))
