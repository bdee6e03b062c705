"""The bytes that a pass needs on one policy rank, beside its weights. This follows policy/layers, tensor by tensor.

Micro-batches are taken to be full, every token to be in the loss mask, and experts to be evenly loaded.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nemo_rl.config.schema.megatron import Block
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.kernels.tuning import LOGITS_AT_ONCE, MASK_BITS, PAIRS_AT_ONCE, gathers
from nemo_rl.models.architecture import Activation, Architecture, Experts, GroupedAttention, KimiDelta, LinearAttention
from nemo_rl.models.fp8 import BLOCK
from nemo_rl.planning.context import CpComm, cp_comm_in
from nemo_rl.planning.indexer_memory import indexer_loss_bytes, selecting_bytes
from nemo_rl.planning.policy import PolicyLayout


@dataclass(frozen=True)
class Cost:
    kept: float  # from the forward pass to the backward one
    backward: float  # at the backward pass's peak, beyond that
    forward: float  # at the peak of a pass without gradients


def _kept_units(activation: Activation) -> int:
    """How many tensors of an MLP's width its activation keeps. Only SwiGLU has a kernel, and a clamp copies."""
    return 2 + (activation.kind == "geglu") + 2 * (activation.limit is not None)


@dataclass
class Pass:
    """One micro-batch of `tokens` through a stage."""

    model: Architecture
    config: PolicyConfig
    layout: PolicyLayout
    stage: int
    tokens: int
    filters: bool  # whether sampling has top-k or top-p
    in_fp8: frozenset[str] = frozenset()  # the modules whose products run on FP8 kernels

    def __post_init__(self) -> None:
        model, config, layout = self.model, self.config, self.layout
        self._item = config.item_bytes
        self._trains_base = not config.megatron_cfg.peft.enabled
        self._local_tokens = self.tokens / layout.context
        # Between layers, each tensor-parallel rank has a shard of the local tokens' hidden states.
        self._state = self._item * model.hidden_size * self._local_tokens / layout.tensor
        self._streams = self._state * model.streams
        self._vocabulary = 1 if model.score_head else model.vocab_size // layout.tensor
        self._is_last = self.stage == len(layout.stages) - 1
        self._is_sparse = bool(model.indexer and config.max_total_sequence_length > model.indexer.top_k)
        self._selecting = selecting_bytes(model, config, self._local_tokens / layout.tensor) * self._is_sparse
        self._indexer_loss = indexer_loss_bytes(model, config, self._local_tokens, layout.tensor)

    def without_gradients(self) -> float:
        blocks = [cost.forward for layer in self._layers() for cost in self._blocks(layer).values()]
        return self._masks() + 3 * self._streams + max(*blocks, self._selecting, self._head().forward)

    def with_gradients(self, in_flight: float) -> tuple[float, float]:
        """The peak on the device, and what is offloaded to the host."""
        kept, offloaded, peak, on_host = self._masks() + self._streams, 0.0, 0.0, 0.0
        for layer in self._layers():
            cost, on_host = self._layer(layer)
            kept, offloaded = kept + cost.kept, offloaded + on_host
            peak = max(peak, kept + cost.backward, kept + self._selecting + self._indexer_loss)
        head = self._head()
        gradient = self._item * self._vocabulary * self.model.hidden_size * self._trains_base
        embedding = gradient * (1 + self.model.tied_head)
        # The block that was offloaded last stays until the next copies start.
        peak = max(peak, kept + on_host + head.kept + head.backward, embedding if self.stage == 0 else 0)
        return peak + (in_flight - 1) * kept, 2 * offloaded * in_flight  # pinned sizes round up to a power of two

    @property
    def _gathers(self) -> bool:
        indexer, heads = self.model.indexer, self.model.attention.heads // self.layout.tensor
        seen = self.config.max_total_sequence_length / 2
        is_megatrons = self.config.megatron_cfg.sparse_attention_kernel != "triton"
        return bool(indexer and self._is_sparse and (is_megatrons or gathers(heads, indexer.top_k, seen, self.tokens)))

    def _layers(self) -> Sequence[int]:
        mtp = self.config.megatron_cfg.mtp_num_layers * self._is_last
        return [*self.layout.stages[self.stage], *[self.model.num_layers] * mtp]

    def _layer(self, layer: int) -> tuple[Cost, float]:
        """A layer's cost with recompute and offload applied, and its bytes on the host."""
        megatron, blocks = self.config.megatron_cfg, self._blocks(layer)
        kept = backward = on_host = on_its_way = 0.0
        if megatron.recomputes("layer"):
            attention, mlp = [Cost(0, 0, 0), *blocks.values()][-2:]  # a layer may have only one
            extra = max(attention.backward, mlp.kept + mlp.backward) - mlp.kept
            blocks = {"layer": Cost(attention.kept + mlp.kept, extra, 0)}
        for block, cost in blocks.items():
            stays = self._streams if megatron.recomputes(block) else cost.kept
            on_host += stays * megatron.offloads(block)
            on_its_way = max(on_its_way, stays * megatron.offloads(block))
            stays *= not megatron.offloads(block)
            kept, backward = kept + stays, max(backward - stays, cost.kept - stays + cost.backward)
        # While a block runs, the offloaded block before it is on its way, and takes memory here too.
        return Cost(kept, backward + self._streams + on_its_way, 0), on_host

    def _blocks(self, layer: int) -> dict[Block, Cost]:
        model, blocks = self.model, dict[Block, Cost]()
        if recurrent := model.linear_attention_in(layer):
            blocks["core_attn"] = self._linear_attention(recurrent)
        elif model.has_attention(layer):
            blocks["core_attn"] = attention = self._attention(layer)
            if (saved := self._saved(layer, "self_attn.o_proj")) < 1:  # attention's kernel keeps its own output too
                out = self._item * self._local_tokens * model.attention.heads * model.attention.value_dim
                blocks["core_attn"] = replace(attention, kept=attention.kept + saved * out / self.layout.tensor)
        if experts := model.experts_in(layer):
            blocks["moe"] = self._moe(experts, layer)
        elif model.has_mlp(layer):
            blocks["mlp"] = self._mlp(model.mlp_size, self._saved(layer, "mlp.down_proj"))
        return {name: self._with_residual(cost) for name, cost in blocks.items()}

    def _with_residual(self, block: Cost) -> Cost:
        """Hyper-connections keep the streams and the block's output, and find their weights from a float32 copy."""
        kept = block.kept + self._state * (self.model.norms == "both")
        if not self.model.hyper_connections:
            return replace(block, kept=kept)
        wide = self._streams * 4 / self._item
        return Cost(kept + self._streams + self._state, max(block.backward, 4 * wide), max(block.forward, 2 * wide))

    def _saved(self, layer: int, module: str) -> float:
        """The share of its input's bytes that a product keeps. An adapter keeps the input as it is."""
        keeps_fp8 = self._trains_base and f"model.layers.{layer}.{module}" in self.in_fp8
        return (1 + 4 / BLOCK) / self._item if keeps_fp8 else 1

    def _linear_attention(self, shape: LinearAttention) -> Cost:
        """The convolution keeps its input once for each tap, and the backward kernel a state for each 64 tokens."""
        unit = self._item * self._local_tokens / self.layout.tensor
        channels, values = unit * sum(shape.widths), unit * shape.widths[2]
        if (ranks := self.layout.context) > 1:  # a key head that several context ranks need is repeated
            repeats = ranks / math.gcd(max(1, shape.key_heads // self.layout.tensor), ranks)
            channels = values + (channels - values) * repeats
        kept = self._state * (1 + self.layout.tensor) + channels * (shape.kernel + 3) + 10 * values
        kept += 2 * values * max(0, shape.key_dim / shape.value_dim - 1)  # each value head gets a query and a key
        kept += 4 * values * 4 / self._item * isinstance(shape, KimiDelta)  # the steps to a decay for each channel
        return Cost(kept, 2 * values * shape.key_dim / 64 + 4 * channels, 6 * channels + 6 * values)

    def _attention(self, layer: int) -> Cost:
        shape, item, local, tensor = self.model.attention, self._item, self._local_tokens, self.layout.tensor
        heads, state = shape.heads / tensor, self._state
        out = item * local * heads * shape.value_dim
        if isinstance(shape, GroupedAttention):
            kv_heads = max(1, shape.kv_heads // tensor)
            key = item * local * kv_heads * shape.head_dim
            projected = out + 2 * key
            kept = state * (1 + tensor) + projected + 2 * out
            kept += 3 * out * shape.gated + out * self.config.generation.exact  # vLLM's output, beside ours
            kept += projected * shape.qk_norm
            if self.layout.context == 1:
                return Cost(kept + key, 2 * out + 2 * key, 2 * projected + out)
            crossing = self._crossing(layer, out, 2 * key, out, kv_heads)
            kept -= projected * (not shape.qk_norm)  # the values are copied, so nothing keeps the projection's output
            return Cost(kept + crossing.kept, crossing.backward, 2 * projected + crossing.forward)
        query = item * local * heads * (shape.nope_dim + shape.rope_dim)
        is_gathered = cp_comm_in(self.config.megatron_cfg, self.model, layer) == "all_gather"
        keys = self.tokens if is_gathered else local
        latents = item * (shape.q_rank * local * (1 + 1 / tensor) + shape.kv_rank * (keys + local / tensor))
        kept = 2 * state + latents + query + out
        if not is_gathered:
            crossing = self._crossing(layer, query, query + out, out, shape.heads // tensor)
            return Cost(kept + crossing.kept, crossing.backward, kept + query + out + crossing.forward)
        if shape.indexer and self._gathers:
            absorbed, width = item * local * heads * shape.kv_rank, shape.key_value_width
            terms = item * min(local * shape.indexer.top_k, PAIRS_AT_ONCE) * (width + 2 * heads)
            gradients = absorbed * (1 + width / shape.kv_rank) + 4 * self.tokens * width
            return Cost(kept + 2 * absorbed, gradients + terms - out, kept + 2 * absorbed - out)
        key = query * self.layout.context
        expanded = item * self.tokens * heads * (shape.nope_dim + shape.value_dim)
        value = item * self.tokens * heads * shape.value_dim
        return Cost(kept + key + expanded, out + query + key + value, kept + key + expanded)

    def _crossing(self, layer: int, query: float, pairs: float, out: float, kv_heads: int) -> Cost:
        """What crossing the context ranks adds to the local queries and output. `pairs` is the keys with the values."""
        ranks, wide = self.layout.context, 4 / self._item  # blocks of keys are summed in float32
        comm = cp_comm_in(self.config.megatron_cfg, self.model, layer)
        if comm == "a2a":  # a key head that several ranks need is repeated, and the output is kept in both forms
            pairs *= ranks / math.gcd(kv_heads, ranks)
            return Cost(pairs + out, 2 * (query + pairs), 2 * (query + pairs + out))
        of_queries = out + (wide + 1) * query
        if comm == "p2p":
            return Cost(pairs, of_queries + (4 + 2 * wide) * pairs, 3 * pairs + (wide + 2) * out)
        return Cost(ranks * pairs, of_queries + 2 * (ranks - 1) * pairs, 2 * ranks * pairs + (wide + 2) * out)

    def _mlp(self, size: int, saved: float) -> Cost:
        units, gathered = self._item * self._local_tokens * size / self.layout.tensor, self._state * self.layout.tensor
        gradient = self._item * 2 * size / self.layout.tensor * self.model.hidden_size * self._trains_base
        kept = self._state + saved * gathered + (_kept_units(self.model.activation) + saved) * units
        return Cost(kept, max(2 * units, gradient - units), gathered + 3 * units)

    def _moe(self, experts: Experts, layer: int) -> Cost:
        megatron, layout, hidden = self.config.megatron_cfg, self.layout, experts.latent_size or self.model.hidden_size
        routed = self._state * hidden / self.model.hidden_size * experts.per_token * layout.expert_tensor
        if self.in_fp8:  # each expert's rows are padded to whole blocks
            routed += self._item * hidden * (BLOCK - 1) * experts.count / layout.expert
        units = routed / hidden * experts.size / layout.expert_tensor
        router_input = self._state / self._item * (8 if megatron.moe_router_dtype == "fp64" else 4)
        gradient = self._item * experts.count / layout.expert * 2 * experts.size / layout.expert_tensor * hidden
        gradient *= self._trains_base
        ranks, moving = layout.expert * layout.expert_tensor, routed
        if ranks > 1 and megatron.moe_token_dispatcher_type == "allgather":
            moving += routed + ranks * self._state * (1 + 8 / self._item)  # every rank's tokens, and float32 sums
        elif ranks > 1:
            moving += 2 * routed
        if ranks > 1 and megatron.moe_dispatch_chunks > 1 and not megatron.moe_enable_deepep:
            gradient *= 2.5  # one chunk's gradients of both matrices are held while the next chunk's are computed
        saved, of_shared = (self._saved(layer, f"mlp.{name}.down_proj") for name in ("experts", "shared_experts"))
        shared = self._mlp(experts.shared_size, of_shared) if experts.shared_size else Cost(self._state, 0, 0)
        kept = saved * (routed + units) + (8 if experts.clamped else _kept_units(experts.activation)) * units
        kept += router_input * (not megatron.freeze_moe_router)
        backward = max(moving, routed + units + gradient / 2, routed + gradient - units) + self._state
        forward = routed + max(3 * units, moving + units) + self._state
        if self.config.generation.exact:  # vLLM's experts run last, on a copy of each token for each of its experts
            forward = 3 * routed + moving + max(units, 3 * units - routed) + self._state
            backward = max(backward, forward)
        return Cost(kept + shared.kept, max(backward, shared.backward - kept), forward)

    def _masks(self) -> float:
        """The attention mask, or each indexer's selection: a bit for each query and key, or each query's indices."""
        indexer, bits = self.model.indexer, self._local_tokens * self.tokens / 8
        if not (indexer and self._is_sparse):
            comms = {cp_comm_in(self.config.megatron_cfg, self.model, layer) for layer in self._layers()}
            return sum(map(self._causal_mask, comms))
        selections = sum(layer in indexer.layers for layer in self._layers())
        return selections * (4 * self._local_tokens * indexer.top_k if self._gathers else bits)

    def _causal_mask(self, comm: CpComm) -> float:
        """Beyond `MASK_BITS`, attention across context ranks keeps only its lists of tiles."""
        pairs = self.tokens * (self.tokens if comm == "a2a" else self._local_tokens)
        crosses = self.layout.context > 1 and (
            comm != "all_gather" or isinstance(self.model.attention, GroupedAttention)
        )
        return pairs / (512 if crosses and pairs > MASK_BITS else 8)

    def _head(self) -> Cost:
        if not self._is_last:
            return Cost(0, 0, 0)
        width = self.model.vocab_size if self.filters else self._vocabulary
        chunk = min(self._local_tokens, self.config.logprob_chunk_size or LOGITS_AT_ONCE // width)
        gradient = self._item * self._vocabulary * self.model.hidden_size  # its space keeps logits until it is written
        states, logits = self._state * (1 + self.layout.tensor), chunk * self._vocabulary
        kept = states + (states + gradient) * self.config.megatron_cfg.mtp_num_layers
        if not self.filters:
            summed = self._state * self.layout.tensor * (1 + 4 / self._item)  # the states' gradient, in float32 first
            return Cost(kept + gradient, self._item * logits + summed, states + self._item * logits)
        ranking = 4 * chunk * width * 8  # a sort keeps 64-bit indices, twice
        backward = max(4 * logits + ranking, self._item * logits + gradient) + gradient * (self._local_tokens > chunk)
        return Cost(kept, backward + states, states + 8 * logits + ranking)
