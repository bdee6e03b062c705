"""The time of a model's passes and of its optimizer's step, at a layout."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.kernels.tuning import gathering_cost, gathers
from nemo_rl.models.model import Model
from nemo_rl.planning.context import cp_comm_in
from nemo_rl.planning.flops import Flops, LayerSize
from nemo_rl.planning.policy import PolicyLayout
from nemo_rl.planning.timing import rates
from nemo_rl.planning.timing.rates import Rates
from nemo_rl.planning.timing.work import Work

_FORWARD_SHARE = 0.27  # of attention, of the work outside products, and of launching


@dataclass(frozen=True)
class PassTimes:
    """The slowest pipeline stage sets the pace."""

    model: Model
    flops: Flops
    config: MegatronConfig
    layout: PolicyLayout
    rates: Rates

    def of_pass(self, work: Work, training: bool) -> float:
        """The other stages add the time in which the pipeline fills and drains, which interleaving divides."""
        stages, virtual = self._micro_batch(work, training), self.layout.virtual
        micro_batches = max(work.micro_batches, len(stages) if virtual > 1 else 1)
        return max(stages) * micro_batches + (sum(stages) - max(stages)) / virtual

    def of_update(self, work: Work, pass_follows: bool) -> float:
        """Reducing the gradients, the optimizer's step, and gathering the weights. An adapter's is negligible."""
        if self.model.lora:
            return 0
        settings, last = self.config.distributed_data_parallel_config, len(self._stages) - 1
        overlaps = settings.overlap_grad_reduce and not settings.reduce_scatter_with_fp32_accumulation
        shares = (
            2 / 3 * (overlaps and not self.config.optimizer.votes),
            settings.overlap_param_gather * pass_follows / 3,
        )
        return max(
            self._update(layers, self.flops.head * self._ends(stage, last), *(share * seconds for share in shares))
            for stage, (layers, seconds) in enumerate(zip(self._stages, self._micro_batch(work, True), strict=True))
        )

    def _micro_batch(self, work: Work, training: bool) -> list[float]:
        """Its time on each stage."""
        of_layer = {layer: self._layer(layer, work, training) for layer in set(self.flops.layers)}
        stages = [sum(of_layer[layer] * count for layer, count in own.items()) for own in self._stages]
        stages[-1] += self._head(work, training) * (1 + self.config.mtp_num_layers * training)
        stages[-1] += of_layer[self.flops.layers[-1]] * self.config.mtp_num_layers * training
        return stages

    @cached_property
    def _stages(self) -> list[Counter[LayerSize]]:
        return [Counter(self.flops.layers[layer] for layer in stage) for stage in self.layout.stages]

    def _ends(self, stage: int, last: int) -> int:
        """How many of the embedding and the head a stage has."""
        return 1 if self.model.architecture.tied_head and not last else (stage == 0) + (stage == last)

    def _held(self, layer: LayerSize) -> tuple[float, float]:
        """A rank's dense weights and experts' weights."""
        experts, layout = self.model.architecture.experts, self.layout
        own = experts.count / layout.expert / layout.expert_tensor if experts else 0
        return layer.dense / layout.tensor, layer.expert * own

    def _layer(self, layer: LayerSize, work: Work, training: bool) -> float:
        """The host launches kernels while the device computes, so the slower of the two counts."""
        timed, held = self.rates, sum(self._held(layer))
        tokens, in_fp8 = work.tokens / self.layout.tensor / self.layout.context, self.config.fp8_cfg.enabled
        product = timed.of_products(2 * layer.used * tokens) / (rates.FP8_SPEED_UP if in_fp8 else 1)
        product = max(product, timed.of_memory(held * timed.item_bytes))
        converting = timed.of_memory(rates.CONVERSION_BYTES * held) * bool(in_fp8 or self.model.quantisation)
        rest = self._attention(layer, work) + timed.of_memory(rates.OUTPUT_BYTES * layer.outputs * tokens)
        exchanging = self._exchanges(layer, work)
        forward = product + converting + _FORWARD_SHARE * rest + exchanging
        backward = product + converting + (1 - _FORWARD_SHARE) * rest + exchanging
        backward += 0 if self.model.lora else product + timed.of_memory(rates.GRADIENT_BYTES * held)
        forwards = 1 + training * self._recomputed
        launching = rates.LAUNCHING * (_FORWARD_SHARE * forwards + (1 - _FORWARD_SHARE) * training)
        computing = forward * forwards + backward * training + self._indexer(layer, work)
        return max(launching, computing, self._sharded(held, training))

    @property
    def _recomputed(self) -> float:
        """The share of a layer. Attention is taken to be half of it."""
        recomputes = self.config.recomputes
        return recomputes("layer") or (recomputes("core_attn") + (recomputes("moe") or recomputes("mlp"))) / 2

    def _attention(self, layer: LayerSize, work: Work) -> float:
        """Forward and backward. Under a mask, sparse attention passes over every visible key."""
        heads = self.model.architecture.attention.heads // self.layout.tensor
        keys = work.keys(work.lengths.total if layer.is_sparse else layer.most_keys)
        if self._selects(layer, work) and gathers(heads, layer.most_keys, keys / work.tokens, int(work.tokens)):
            keys = work.tokens * gathering_cost(heads, layer.most_keys) / heads
        else:
            keys += rates.TILE_KEYS * work.tokens
        return self.rates.of_attention(6 * layer.per_key * keys / self.layout.tensor / self.layout.context)

    def _indexer(self, layer: LayerSize, work: Work) -> float:
        keys = work.keys(work.lengths.total) * self._selects(layer, work) / self.layout.tensor / self.layout.context
        return self.rates.of_attention(2 * layer.per_indexed_key * keys)

    def _selects(self, layer: LayerSize, work: Work) -> bool:
        return layer.is_sparse and work.lengths.total > layer.most_keys

    def _exchanges(self, layer: LayerSize, work: Work) -> float:
        """What is not hidden, in one direction. TP gathers and scatters around both blocks, and none of that is."""
        states = self.rates.item_bytes * self.model.architecture.hidden_size * work.tokens / self.layout.context
        of_tensor = 4 * self.rates.of_collective(states, self.layout.tensor, self.layout.tensor)
        return of_tensor + self._of_context(layer, work, states) + self._of_experts(layer, work, states)

    def _of_context(self, layer: LayerSize, work: Work, states: float) -> float:
        shape, ranks, timed = self.model.architecture, self.layout.context, self.rates
        comm, span = cp_comm_in(self.config, shape, 0), self.layout.tensor * ranks
        if comm == "a2a" or not layer.per_key:  # queries, keys, values and outputs, of which half are hidden
            return 2 * timed.of_collective(states / self.layout.tensor, ranks, span)
        keys = timed.of_collective(timed.item_bytes * shape.attention.key_value_width * work.tokens, ranks, span)
        hiding = _FORWARD_SHARE * self._attention(layer, work) * (1 - 1 / ranks if comm == "p2p" else 1 / ranks)
        return max(0, keys - hiding)

    def _of_experts(self, layer: LayerSize, work: Work, states: float) -> float:
        """The shared expert hides one chunk's way there and back, and the routed experts hide the other chunks'."""
        shape, layout, chunks = self.model.architecture, self.layout, self.config.moe_dispatch_chunks
        if not (shape.experts and layer.expert):
            return 0
        ranks, tokens = layout.expert * layout.expert_tensor, work.tokens / layout.tensor / layout.context
        routed = states / layout.tensor * shape.experts.per_token * layout.expert_tensor
        each = 2 * self.rates.of_collective(routed / chunks, ranks, ranks)
        if self.config.moe_enable_deepep:
            return each * chunks
        shared = self.rates.of_products(2 * tokens * layer.expert * shape.experts.shared_size / shape.experts.size)
        others = self.rates.of_products(2 * tokens * layer.expert * shape.experts.per_token / chunks)
        return max(0, each - shared) + (chunks - 1) * max(0, each - others)

    def _sharded(self, held: float, training: bool) -> float:
        """FSDP gathers a layer for each direction and reduces its gradient, beside the other layers' work."""
        replicas, moved = self.layout.ranks // self.layout.tensor, self.rates.item_bytes * (1 + training) + 4 * training
        return self.rates.of_collective(moved * held, replicas, self.layout.ranks) if self.layout.fsdp else 0

    def _head(self, work: Work, training: bool) -> float:
        """With the embedding's gradient."""
        head, labels = self.flops.head / self.layout.tensor, work.labels / self.layout.context
        logits, trains_it = labels * head / self.model.architecture.hidden_size, training and not self.model.lora
        moved = rates.OUTPUT_BYTES * logits * (1 if training else _FORWARD_SHARE)
        moved += rates.GRADIENT_BYTES * head * self._ends(0, 0) * trains_it
        products = (self.flops.per_weight if training else 2) * labels * head
        return self.rates.of_products(products) + self.rates.of_memory(moved) + self._sharded(head, training)

    def _update(self, layers: Counter[LayerSize], at_ends: float, backward: float, forward: float) -> float:
        """`backward` and `forward` are the times of the passes that hide the reduction and the gathering."""
        layout, timed, optimizer = self.layout, self.rates, self.config.optimizer
        ranks, reducing, gathering, seconds = layout.ranks // len(layout.stages), 0.0, 0.0, 0.0
        dense, experts = (sum(self._held(layer)[kind] * count for layer, count in layers.items()) for kind in (0, 1))
        shares = (dense + at_ends / layout.tensor, layout.tensor), (experts, layout.expert * layout.expert_tensor)
        for held, parts in (share for share in shares if share[0]):
            replicas = ranks // parts
            updated = held / replicas if optimizer.use_distributed_optimizer else held
            reducing += 0 if layout.fsdp else timed.of_collective(4 * held, replicas, ranks)
            gathering += timed.of_collective(timed.item_bytes * held, replicas, ranks)
            seconds += timed.of_memory(rates.OPTIMIZER_BYTES * updated)
            seconds += 24 * updated * optimizer.optimizer_cpu_offload / timed.gpu.host_link
        return seconds + max(0, reducing - backward) + max(0, gathering - forward * (not layout.fsdp))
