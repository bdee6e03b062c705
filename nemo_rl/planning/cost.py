"""A rough time for a step's training, by which layouts are ranked. No multi-GPU run has been compared with it."""

from nemo_rl.models.model import Model
from nemo_rl.models.table import HEAD, Role
from nemo_rl.planning.hardware import Gpu
from nemo_rl.planning.policy import PolicyLayout

EFFICIENCY = 0.4
DESCRIPTION = (
    f"seconds for one update on full-length sequences: the slowest stage's arithmetic at {EFFICIENCY:.0%} of the GPU's "
    "peak and its tensor, context and expert traffic, a third more with recompute, times the micro-batches and the "
    "pipeline's fill; then the gradients' reduction and the offloaded optimizer's copies, but for "
    "an adapter. Nothing overlaps."
)


class CostModel:
    def __init__(self, model: Model, length: int, gpu: Gpu, gpus_per_node: int) -> None:
        self._model = architecture = model.architecture
        self._gpu, self._gpus_per_node = gpu, gpus_per_node
        self._trains_all = model.lora is None
        used = architecture.experts.per_token if architecture.experts else 0
        layers = [model.outline[layer] for layer in range(architecture.num_layers)]
        self._dense = [sum(w.size for w in ws if w.expert is None and w.role is Role.TRAINED) for ws in layers]
        self._expert = [sum(w.size for w in ws if w.expert is not None) for ws in layers]
        self._head = sum(weight.size for weight in model.outline[None] if weight.name == HEAD)
        attending = architecture.attention.heads * architecture.attention.value_dim * length  # half the keys, twice
        self._flops = [6 * (a + b * used + attending) for a, b in zip(self._dense, self._expert, strict=True)]

    def seconds(self, layout: PolicyLayout, tokens: int, micro_batches: int, recomputes: bool, offloads: bool) -> float:
        """The time for an update of `micro_batches` with `tokens` each, on every data-parallel rank."""
        last = len(layout.stages) - 1
        per_token = max(self._per_token(layout, stage, index == last) for index, stage in enumerate(layout.stages))
        passes = per_token * tokens * (micro_batches + last) * (4 / 3 if recomputes else 1)
        return passes + self._trains_all * self._update(layout, max(layout.stages, key=len), offloads)

    def _rate(self, span: int) -> float:
        """The bandwidth of a group whose ranks lie within `span` neighbours."""
        return self._gpu.link if span <= self._gpus_per_node else self._gpu.network

    def _per_token(self, layout: PolicyLayout, stage: range, has_head: bool) -> float:
        model, sharing = self._model, layout.tensor * layout.context
        flops = sum(self._flops[stage.start : stage.stop]) + 6 * self._head * has_head
        state = 2 * model.hidden_size / sharing  # bytes of a token's share
        traffic = 8 * state * (layout.tensor - 1) / self._gpu.link
        traffic += 2 * model.attention.key_value_width * 2 * (1 - 1 / layout.context) / self._rate(sharing)
        routed = 4 * state * model.experts.per_token * (1 - 1 / layout.expert) if model.experts else 0
        moe_layers = sum(map(bool, self._expert[stage.start : stage.stop]))
        computing = flops / sharing / (EFFICIENCY * self._gpu.flops)
        return computing + traffic * len(stage) + routed * moe_layers / self._rate(layout.expert)

    def _update(self, layout: PolicyLayout, stage: range, offloads: bool) -> float:
        ranks, seconds = layout.ranks // len(layout.stages), 0.0
        experts = self._model.experts.count if self._model.experts else 0
        for sizes, copies, parts in ((self._dense, 1, layout.tensor), (self._expert, experts, layout.expert)):
            held, replicas = sum(sizes[stage.start : stage.stop]) * copies / parts, ranks // parts
            seconds += 6 * held * (1 - 1 / replicas) / self._rate(ranks)
            seconds += 24 * held / replicas * offloads / self._gpu.host_link
        return seconds
