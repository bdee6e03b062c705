"""What each policy rank holds, in elements, exactly."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.models.lora import is_factor
from nemo_rl.models.model import Model
from nemo_rl.models.table import COLUMNS, EMBEDDING, HEAD, Role, Weight
from nemo_rl.planning.fsdp import keepers, rows_of
from nemo_rl.planning.policy import PolicyLayout

# Megatron's distributed optimizer starts a parameter, and ends a bucket, on multiples of these.
_PARAMETER_ALIGNMENT, _BUCKET_ALIGNMENT = 64, 128


def is_matrix(weight: Weight) -> bool:
    """Whether the weight is a linear map between hidden features, or a LoRA factor of one. Muon updates those."""
    is_at_an_end = weight.name.startswith((EMBEDDING.removesuffix("weight"), HEAD.removesuffix("weight")))
    return len(weight.shape) == 2 and min(weight.shape) > 1 and not is_at_an_end and "conv1d" not in weight.name


@dataclass(frozen=True)
class Parameter:
    weights: list[Weight]  # the entries of the outline that are stacked in it
    size: int
    width: int  # of a row
    quantised: int  # how many of its elements are
    quantised_bytes: int  # of those, with their scales
    trained: bool
    of_experts: bool
    has_a_bucket: bool  # true of an embedding that another stage has too
    float32: bool
    moment_bytes: int  # for each element
    largest_matrix: int  # the unsharded size; 0 unless the parameter holds only matrices


@dataclass(frozen=True)
class Stage:
    """The parameters of any one of a pipeline stage's ranks, in the trainer's order."""

    parameters: list[Parameter]
    layout: PolicyLayout
    shards_optimizer: bool
    bucket_size: int

    @classmethod
    def of(cls, model: Model, config: MegatronConfig, layout: PolicyLayout, stage: int) -> "Stage":
        fused: dict[tuple[int | None, str], list[Weight]] = {}
        for weight in model.with_factors(_weights(model, config, layout, stage)):
            fused.setdefault((weight.layer, weight.parameter), []).append(weight)
        shared = len(layout.stages) > 1 and (model.architecture.tied_head or config.mtp_num_layers > 0)
        parameters = []
        for weights in fused.values():
            weight, are_matrices = weights[-1], all(map(is_matrix, weights))
            quantised = list(filter(model.form_of, weights))
            parameter = Parameter(
                weights,
                size=sum(_on_a_rank(w.size, w, model, layout) for w in weights),
                width=math.prod(weight.shape[1:]) // (_shards(weight, layout) if weight.split == COLUMNS else 1),
                quantised=sum(_on_a_rank(w.size, w, model, layout) for w in quantised),
                quantised_bytes=sum(_quantised_bytes(w, model, layout) for w in quantised),
                trained=weight.is_trained(config.freeze_moe_router),
                of_experts=weight.expert is not None,
                has_a_bucket=shared and weight.name == EMBEDDING,
                float32=weight.float32 or is_factor(weight.name),
                moment_bytes=config.optimizer.moment_bytes(are_matrices),
                largest_matrix=max(w.size for w in weights) * are_matrices,
            )
            parameters.append(parameter)
        bucket_size = config.distributed_data_parallel_config.bucket_elements(layout.data)
        return cls(parameters, layout, config.optimizer.use_distributed_optimizer and not model.lora, bucket_size)

    @property
    def trained(self) -> int:
        return sum(parameter.size for parameter in self.parameters if parameter.trained)

    def weight_bytes(self, item: int) -> int:
        return sum((p.size - p.quantised) * (4 if p.float32 else item) + p.quantised_bytes for p in self.parameters)

    @property
    def kept_whole(self) -> int:
        """Under FSDP, the most elements that a rank keeps whole for refits and saves."""
        sizes, loads = [parameter.size for parameter in self.parameters], Counter[int]()
        for size, keeper in zip(sizes, keepers(sizes, self.layout.data * self.layout.context), strict=True):
            loads[keeper] += size
        return max(loads.values())

    @property
    def gathered(self) -> tuple[int, int]:
        """Under FSDP, the elements of the largest layer, and those outside the layers. Each is gathered as one."""
        units = Counter[int | None]()
        for parameter in self.parameters:
            units[parameter.weights[0].layer] += parameter.size
        outside = units.pop(None)
        return max(units.values()), outside

    def optimized(self, rank: int) -> tuple[int, int]:
        """The elements for which this rank keeps the optimizer's state, and the bytes of their moments."""
        shares = list(self._shares(rank))
        return sum(size for _, size in shares), sum(size * parameter.moment_bytes for parameter, size in shares)

    def _shares(self, rank: int) -> Iterator[tuple[Parameter, int]]:
        layout = self.layout
        ranks = layout.ranks // len(layout.stages)
        for of_experts, parts in ((False, layout.tensor), (True, layout.expert * layout.expert_tensor)):
            trained = [p for p in reversed(self.parameters) if p.trained and p.of_experts == of_experts]
            replica, replicas = (rank % ranks // parts, ranks // parts) if self.shards_optimizer else (0, 1)
            if layout.fsdp:
                yield from ((p, p.width * len(rows_of(p.size // p.width, replica, replicas))) for p in trained)
                continue
            for bucket in _buckets(trained, self.bucket_size):
                yield from zip(bucket, _share(bucket, replica, replicas), strict=True)


def _on_a_rank(whole: int, weight: Weight, model: Model, layout: PolicyLayout) -> int:
    """A rank's part of an entry of the outline, given the elements or the bytes of one whole tensor."""
    owners = 1 if weight.expert is None else layout.expert
    return whole * model.copies(weight) // owners // _shards(weight, layout)


def _shards(weight: Weight, layout: PolicyLayout) -> int:
    return 1 if weight.split is None else layout.tensor if weight.expert is None else layout.expert_tensor


def _quantised_bytes(weight: Weight, model: Model, layout: PolicyLayout) -> int:
    assert model.quantisation
    whole = model.quantisation.held_bytes(weight, _shards(weight, layout) if weight.split == COLUMNS else 1)
    return _on_a_rank(whole, weight, model, layout)


def _weights(model: Model, config: MegatronConfig, layout: PolicyLayout, stage: int) -> Iterator[Weight]:
    architecture, is_last = model.architecture, stage == len(layout.stages) - 1
    ends = {weight.name: weight for weight in model.outline[None]}
    if stage == 0:
        yield ends[EMBEDDING]
    for layer in layout.stages[stage]:
        yield from model.outline[layer]
    if not is_last:
        return
    yield from (weight for name, weight in ends.items() if name not in (EMBEDDING, HEAD))
    if not (architecture.tied_head or architecture.score_head):
        yield ends[HEAD]
    if config.mtp_num_layers:
        yield from (weight for weight in model.outline[architecture.num_layers] if weight.role is not Role.CARRIED)
    if stage > 0 and (architecture.tied_head or config.mtp_num_layers):
        yield ends[EMBEDDING]


def _buckets(parameters: list[Parameter], bucket_size: int) -> Iterator[list[Parameter]]:
    bucket, end = list[Parameter](), 0
    for parameter in parameters:
        if bucket and (end >= bucket_size or parameter.has_a_bucket or bucket[-1].has_a_bucket):
            yield bucket
            bucket, end = [], 0
        bucket.append(parameter)
        end += -end % _PARAMETER_ALIGNMENT + parameter.size
    yield bucket


def _share(bucket: list[Parameter], replica: int, replicas: int) -> list[int]:
    """Each replica takes an equal slice of the padded bucket, and has no state for the padding in it."""
    spans, end = [], 0
    for parameter in bucket:
        start = end + -end % _PARAMETER_ALIGNMENT
        spans.append((start, end := start + parameter.size))
    width = (end + -end % math.lcm(replicas, _BUCKET_ALIGNMENT)) // replicas
    return [max(0, min(stop, width * (replica + 1)) - max(start, width * replica)) for start, stop in spans]
