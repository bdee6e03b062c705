"""The layer and its parts, each against its peers on the same random inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from glm5 import peers
from glm5.layers import DEVICE, Layers
from glm5.measure import Comparison, Outcome, Work, backward_of
from glm5.peer_layer import moe_block, peer_layer
from torch import Tensor, nn

from nemo_rl.kernels.indexer import select_keys
from nemo_rl.kernels.key_mask import KeyMask
from nemo_rl.policy.layers.head import label_logprobs
from nemo_rl.policy.layers.latent_attention import LatentAttentionLayer
from nemo_rl.policy.layers.mesh import Axis, Mesh
from nemo_rl.records.sampling import Sampling

ON_GPU = DEVICE.type == "cuda"
VOCABULARY = 154_880 if ON_GPU else 512
INDEXER, EXPERTS = "Indexer and top-k", "MoE block"


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


@dataclass(frozen=True)
class Comparisons:
    layers: Layers
    megatron: nn.Module | None  # with TileLang
    outcomes: list[Outcome]  # so far

    def of(self, part: str, tokens: int) -> Iterator[Comparison]:
        """One at a time, since each holds its inputs."""
        heads, is_sparse = self.layers.shape.attention.heads, tokens > self.layers.shape.indexer.top_k
        match part:
            case "attention" | "shard":
                yield self.attention(heads if part == "attention" else max(1, heads // 8), tokens)
            case "choice" if is_sparse:
                yield from (self.attention(own, tokens, against_mask=True) for own in (heads, max(1, heads // 8)))
            case "indexer" if is_sparse:
                yield self.indexer(tokens)
            case "experts" | "layer" | "head":
                yield getattr(self, part)(tokens)

    def layer(self, tokens: int) -> Comparison:
        """The peer's layer has the kernels that were the fastest at this length, so the parts must come first."""
        layers, megatron, shape = self.layers, self.megatron, self.layers.shape.attention
        x, upstream = random(2, tokens, layers.shape.hidden_size)

        def work(module: nn.Module, function: Callable[[Tensor], Tensor]) -> Work:
            return backward_of(function, [x], list(module.parameters()), upstream)

        def transformers(experts: str, x: Tensor) -> Tensor:
            if layers.transformers.config._experts_implementation != experts:
                layers.transformers.set_experts_implementation(experts)
            return layers.transformers(inputs_embeds=x[None], use_cache=False)[0].squeeze(0)

        best = {own.name: own.best for own in self.outcomes if own.tokens == tokens and own.peers}
        names = [best.get(part) for part in (f"Attention, {shape.heads} heads", INDEXER, EXPERTS)]
        tables = self._attention_kernels(shape, tokens), self._indexer_kernels, peers.expert_kernels(ON_GPU)
        kernels = [table.get(name) for table, name in zip(tables, names, strict=True)]
        of_parts = work(layers.ours, lambda x: peer_layer(layers.ours, *kernels, layers.batch(tokens), x))
        found = {" + ".join(filter(None, names)) or "The best parts": of_parts}
        if megatron:
            found["Megatron"] = work(megatron, lambda x: megatron(x[:, None], attention_mask=None)[0].squeeze(1))
        if tokens <= 8192:  # its attention needs 68 GiB at 16,384
            found["transformers"] = work(layers.transformers, partial(transformers, "grouped_mm"))
        ours = work(layers.ours, lambda x: layers.ours.transform(x, layers.batch(tokens)))
        return Comparison("One layer", tokens, ours, found, residuals=[x, upstream])

    def experts(self, tokens: int) -> Comparison:
        moe, batch = self.layers.ours.mlp, self.layers.batch(tokens)
        x, upstream = random(2, tokens, self.layers.shape.hidden_size)
        work = partial(backward_of, inputs=[x], weights=list(moe.parameters()), upstream=upstream)
        found = {name: work(partial(moe_block, moe, own, batch)) for name, own in peers.expert_kernels(ON_GPU).items()}
        return Comparison(EXPERTS, tokens, work(lambda x: moe(x, batch)), found)

    def indexer(self, tokens: int) -> Comparison:
        """Queries and keys are exact in FP8, so that every kernel sees the same values."""
        shape, spans = self.layers.shape.indexer, self.layers.batch(tokens).spans
        query, key = (random(tokens, *own, shape.head_dim) for own in ([shape.heads], []))
        query, key = (own.to(torch.float8_e4m3fn).bfloat16() for own in (query, key))
        inputs = query, key, random(tokens, shape.heads).float()

        def unshared(ours: Tensor, theirs: Tensor) -> float:
            ours, theirs = (KeyMask.from_indices(indices, tokens).dense() for indices in (ours, theirs))
            return float((ours != theirs).sum() / ours.sum())

        def work(select: Callable[..., Tensor], *arguments: object) -> Work:
            return lambda backward: [select(*inputs, *arguments, shape.top_k)]

        found = {name: work(own) for name, own in self._indexer_kernels.items()}
        return Comparison(INDEXER, tokens, work(select_keys, spans, tokens), found, unshared, most_error=2e-3)

    def attention(self, heads: int, tokens: int, against_mask: bool = False) -> Comparison:
        """From queries, latents and indices to each head's output, so both sides apply `kv_b_proj`."""
        shape, batch = replace(self.layers.shape.attention, heads=heads), self.layers.batch(tokens)
        with torch.device("meta"):
            module = LatentAttentionLayer(shape, self.layers.shape.hidden_size, 0, Mesh())
        up = module.kv_b_proj.weight = nn.Parameter(random(*module.kv_b_proj.weight.shape) * shape.kv_rank**-0.5)
        (indices,) = self.indexer(tokens).ours(False)
        inputs = random(tokens, heads, shape.nope_dim + shape.rope_dim), random(tokens, shape.kv_rank + shape.rope_dim)
        work = partial(backward_of, inputs=inputs, weights=[up], upstream=random(tokens, heads, shape.value_dim))
        if against_mask:
            masked = {"Our mask": work(lambda *pair: module.attend(*pair, KeyMask.from_indices(indices, tokens)))}
            return Comparison(f"Gathering, {heads} heads", tokens, work(partial(module.attend, seen=indices)), masked)

        def ours(*pair: Tensor) -> Tensor:
            is_sparse = tokens > shape.indexer.top_k
            return module.attend(*pair, module.gather_selection(indices, batch) if is_sparse else batch.mask())

        kernels = self._attention_kernels(shape, tokens)
        found = {name: work(partial(own, up, keys=indices)) for name, own in kernels.items()}
        return Comparison(f"Attention, {heads} heads", tokens, work(ours), found)

    def head(self, tokens: int) -> Comparison:
        hidden, targets = self.layers.shape.hidden_size, torch.randint(VOCABULARY, (tokens,), device=DEVICE)
        inputs = random(tokens, hidden), random(VOCABULARY, hidden) * 0.02
        work = partial(backward_of, inputs=inputs, weights=[], upstream=random(tokens).float())
        ours = work(lambda *pair: label_logprobs(*pair, targets, Sampling(), Axis(), None)[:, 0])
        plain = work(lambda x, weight: (x @ weight.T).float().log_softmax(1).gather(1, targets[:, None])[:, 0])
        return Comparison("Log-probabilities", tokens, ours, {"The plain head": plain})

    def _attention_kernels(self, shape: object, tokens: int) -> peers.Kernels:
        return peers.attention_kernels(shape, tokens, ON_GPU, bool(self.megatron))

    @property
    def _indexer_kernels(self) -> peers.Kernels:
        return peers.indexer_kernels(ON_GPU, bool(self.megatron))
