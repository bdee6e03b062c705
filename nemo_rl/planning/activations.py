"""The bytes that a pass needs on one policy rank, beside its weights. This follows policy/layers, tensor by tensor.

Micro-batches are taken to be full, every token to be in the loss mask, and experts to be evenly loaded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nemo_rl.config.schema.megatron import Block
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.kernels.tuning import LOGITS_AT_ONCE, PAIRS_AT_ONCE, gathers
from nemo_rl.models.architecture import Architecture, DeltaNet, Experts, GroupedAttention
from nemo_rl.models.fp8 import BLOCK
from nemo_rl.planning.indexer_memory import indexer_loss_bytes, selecting_bytes
from nemo_rl.planning.policy import PolicyLayout


@dataclass(frozen=True)
class Cost:
    kept: float  # from the forward pass to the backward one
    backward: float  # at the backward pass's peak, beyond that
    forward: float  # at the peak of a pass without gradients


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
        self._vocabulary = 1 if model.score_head else model.vocab_size // layout.tensor
        self._is_last = self.stage == len(layout.stages) - 1
        self._is_sparse = bool(model.indexer and config.max_total_sequence_length > model.indexer.top_k)
        self._selecting = selecting_bytes(model, config, self._local_tokens / layout.tensor) * self._is_sparse
        self._indexer_loss = indexer_loss_bytes(model, config, self._local_tokens, layout.tensor)

    def without_gradients(self) -> float:
        blocks = [cost.forward for layer in self._layers() for cost in self._blocks(layer).values()]
        return self._masks() + 3 * self._state + max(*blocks, self._selecting, self._head().forward)

    def with_gradients(self, in_flight: float) -> tuple[float, float]:
        """The peak on the device, and what is offloaded to the host."""
        kept, offloaded, peak = self._masks() + self._state, 0.0, 0.0
        for layer in self._layers():
            cost, on_host = self._layer(layer)
            kept, offloaded = kept + cost.kept, offloaded + on_host
            peak = max(peak, kept + cost.backward, kept + self._selecting + self._indexer_loss)
        head = self._head()
        gradient = self._item * self._vocabulary * self.model.hidden_size * self._trains_base
        embedding = gradient * (1 + self.model.tied_head)
        peak = max(peak, kept + head.kept + head.backward, embedding if self.stage == 0 else 0)
        return peak + (in_flight - 1) * kept, offloaded * in_flight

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
        kept = backward = on_host = 0.0
        if megatron.recomputes("layer"):
            attention, mlp = blocks.values()
            extra = max(attention.backward, mlp.kept + mlp.backward) - mlp.kept
            blocks = {"layer": Cost(attention.kept + mlp.kept, extra, 0)}
        for block, cost in blocks.items():
            stays = self._state if megatron.recomputes(block) else cost.kept
            on_host += stays * megatron.offloads(block)
            stays *= not megatron.offloads(block)
            # A block that is offloaded and not recomputed comes back one tensor at a time.
            returns = cost.kept - stays if megatron.recomputes(block) else (cost.kept - stays) / 2
            kept, backward = kept + stays, max(backward - stays, returns + cost.backward)
        return Cost(kept, backward + self._state, 0), on_host

    def _blocks(self, layer: int) -> dict[Block, Cost]:
        experts, delta_net = self.model.experts_in(layer), self.model.delta_net_in(layer)
        attention = self._delta_net(delta_net) if delta_net else self._attention()
        if (saved := self._saved(layer, "self_attn.o_proj")) < 1:  # attention's kernel keeps its own output too
            out = self._item * self._local_tokens * self.model.attention.heads * self.model.attention.value_dim
            attention = replace(attention, kept=attention.kept + saved * out / self.layout.tensor)
        if experts:
            return {"core_attn": attention, "moe": self._moe(experts, layer)}
        return {"core_attn": attention, "mlp": self._mlp(self.model.mlp_size, self._saved(layer, "mlp.down_proj"))}

    def _saved(self, layer: int, module: str) -> float:
        """The share of its input's bytes that a product keeps. An adapter keeps the input as it is."""
        keeps_fp8 = self._trains_base and f"model.layers.{layer}.{module}" in self.in_fp8
        return (1 + 4 / BLOCK) / self._item if keeps_fp8 else 1

    def _delta_net(self, shape: DeltaNet) -> Cost:
        """The convolution keeps its input once for each tap, and the backward kernel a state for each 64 tokens."""
        unit = self._item * self._local_tokens / self.layout.tensor
        channels, values = unit * sum(shape.widths), unit * shape.widths[2]
        kept = self._state * (1 + self.layout.tensor) + channels * (shape.kernel + 3) + 10 * values
        return Cost(kept, 2 * values * shape.key_dim / 64 + 4 * channels, 6 * channels + 6 * values)

    def _attention(self) -> Cost:
        shape, item, local, tensor = self.model.attention, self._item, self._local_tokens, self.layout.tensor
        heads, state = shape.heads / tensor, self._state
        out = item * local * heads * shape.value_dim
        if isinstance(shape, GroupedAttention):
            key = item * self.tokens * max(1, shape.kv_heads / tensor) * shape.head_dim
            projected = out + 2 * key / self.layout.context
            kept = state * (1 + tensor) + projected + 2 * out + key * min(self.layout.context, 2)
            kept += 3 * out * shape.gated + out * self.config.generation.exact  # vLLM's output, beside ours
            return Cost(kept + projected * shape.qk_norm, 2 * out + 2 * key, 2 * projected + out)
        query = item * local * heads * (shape.nope_dim + shape.rope_dim)
        latents = item * (shape.q_rank * local * (1 + 1 / tensor) + shape.kv_rank * (self.tokens + local / tensor))
        kept = 2 * state + latents + query + out
        if shape.indexer and self._gathers:
            absorbed, width = item * local * heads * shape.kv_rank, shape.key_value_width
            terms = item * min(local * shape.indexer.top_k, PAIRS_AT_ONCE) * (width + 2 * heads)
            gradients = absorbed * (1 + width / shape.kv_rank) + 4 * self.tokens * width
            return Cost(kept + 2 * absorbed, gradients + terms - out, kept + 2 * absorbed - out)
        key = query * self.layout.context
        expanded = item * self.tokens * heads * (shape.nope_dim + shape.value_dim)
        value = item * self.tokens * heads * shape.value_dim
        return Cost(kept + key + expanded, out + query + key + value, kept + key + expanded)

    def _mlp(self, size: int, saved: float) -> Cost:
        units, gathered = self._item * self._local_tokens * size / self.layout.tensor, self._state * self.layout.tensor
        gradient = self._item * 2 * size / self.layout.tensor * self.model.hidden_size * self._trains_base
        kept = self._state + saved * gathered + (2 + saved) * units
        return Cost(kept, max(2 * units, gradient - units), gathered + 3 * units)

    def _moe(self, experts: Experts, layer: int) -> Cost:
        megatron, layout, hidden = self.config.megatron_cfg, self.layout, self.model.hidden_size
        routed = self._state * experts.per_token * layout.expert_tensor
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
        saved, of_shared = (self._saved(layer, f"mlp.{name}.down_proj") for name in ("experts", "shared_experts"))
        shared = self._mlp(experts.shared_size, of_shared) if experts.shared_size else Cost(self._state, 0, 0)
        kept = saved * (routed + units) + (8 if experts.clamped else 2) * units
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
            return bits
        selections = sum(layer in indexer.layers for layer in self._layers())
        return selections * (4 * self._local_tokens * indexer.top_k if self._gathers else bits)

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
