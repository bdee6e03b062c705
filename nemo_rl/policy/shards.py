"""This rank's shard of each tensor in the weight table, as a view into the parameter that holds it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.models.table import EMBEDDING, Weight
from nemo_rl.policy.layers.linear import Linear
from nemo_rl.policy.layers.mesh import Axis, Mesh
from nemo_rl.policy.layers.quantised_weight import QuantisedWeight
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.refit.plan import ShardIndex

_BOUND, KEPT = "shards_in_weight_table", "kept_whole"


@dataclass(frozen=True, eq=False)
class ShardLayout:
    weight: Weight
    start: int  # in the flattened tensor that holds the shard contiguously
    shape: tuple[int, ...]
    part: ShardIndex

    @property
    def size(self) -> int:
        return self.weight.size // self.part.count

    @property
    def offsets(self) -> tuple[int, ...]:
        """The position of the shard's first element in the whole tensor."""
        return tuple(self.part.index * size if axis == self.weight.split else 0 for axis, size in enumerate(self.shape))

    @property
    def region(self) -> tuple[slice, ...]:
        return tuple(slice(offset, offset + size) for offset, size in zip(self.offsets, self.shape, strict=True))

    def within(self, holder: Tensor) -> Tensor:
        return holder.view(-1)[self.start : self.start + self.size].view(self.shape)

    def overlap(self, span: range) -> range:
        """The elements of the flattened shard that lie in this span of the flattened parameter."""
        return range(max(span.start - self.start, 0), min(span.stop - self.start, self.size))

    def indices_in_whole(self, elements: Tensor) -> Tensor:
        """Turns indices into the flattened shard into indices into the flattened whole tensor."""
        contiguous = math.prod(self.shape[self.weight.split or 0 :])
        return elements + (elements // contiguous * (self.part.count - 1) + self.part.index) * contiguous


@dataclass(frozen=True, eq=False)
class Shard(ShardLayout):
    parameter: nn.Parameter

    @property
    def data(self) -> Tensor:
        return self.within(self.parameter.data)

    @property
    def is_kept(self) -> bool | None:
        """Under FSDP, whether this is the one replica on which `data` has memory. None if it has on all."""
        return vars(self.parameter).get(KEPT)

    def is_duplicate(self, mesh: Mesh) -> bool:
        """Whether the shard repeats the first stage's embedding, or a tensor that the first tensor rank has whole."""
        axis = mesh.tensor if self.weight.expert is None else mesh.expert_tensor
        return bool(vars(self.parameter).get("shared") or (self.weight.split is None and axis.rank))


@dataclass(frozen=True, eq=False)
class QuantisedShard(ShardLayout):
    """A frozen weight's shard in a quantised matrix."""

    parameter: QuantisedWeight

    @property
    def data(self) -> Tensor | QuantisedMatrix:
        return self.parameter.view(self.start, self.shape[0])

    def load(self, value: Tensor | QuantisedMatrix) -> None:
        for own, given in zip(_tensors_of(self.data), _tensors_of(value), strict=True):
            assert own.shape == given.shape
            own.copy_(given)


def _tensors_of(held: Tensor | QuantisedMatrix) -> tuple[Tensor, ...]:
    return (held,) if isinstance(held, Tensor) else (held.values, held.scales)


def shards_of(parameter: nn.Parameter) -> list[ShardLayout]:
    return vars(parameter)[_BOUND]


def bind(model: Transformer, weights: Sequence[Weight]) -> list[Shard]:
    """Finds each weight's shard in the model. Also freezes parameters, and marks them for Megatron's reductions."""
    filled, shards = Counter[nn.Parameter](), []
    contents = defaultdict[nn.Parameter, list[ShardLayout]](list)
    for layout, parameter in _layouts(model, weights, nn.Parameter):
        weight = layout.weight
        shards.append(Shard(**vars(layout), parameter=parameter))
        contents[parameter].append(layout)  # a Shard would make a cycle, which delays freeing the parameter
        filled[parameter] += layout.size

        parameter.requires_grad_(weight.is_trained(model.builder.config.freeze_moe_router))
        vars(parameter).update(
            {_BOUND: contents[parameter]},
            tensor_model_parallel=weight.split is not None,
            sequence_parallel=weight.split is None,  # each tensor rank has the gradient of only its tokens
            allreduce=weight.expert is None,  # an expert's replicas have a separate process group
        )
    # An adapter is bound after its base, whose parameters then have their marks.
    unbound = ((name, p) for name, p in model.named_parameters() if p in filled or _BOUND not in vars(p))
    uncovered = [name for name, parameter in unbound if filled[parameter] != parameter.numel()]
    assert not uncovered, f"the weight table and the layers disagree on {uncovered}"
    return shards


def bind_quantised(model: Transformer, weights: Sequence[Weight]) -> list[QuantisedShard]:
    """The shards that `bind` leaves out."""
    return [QuantisedShard(**vars(own), parameter=held) for own, held in _layouts(model, weights, QuantisedWeight)]


def _layouts[Holder](
    model: Transformer, weights: Sequence[Weight], kind: type[Holder]
) -> Iterator[tuple[ShardLayout, Holder]]:
    mesh, filled = model.builder.mesh, Counter[Holder]()
    for weight, holder in _local_weights(model, weights):
        if isinstance(holder, kind):
            axis = Axis() if weight.split is None else mesh.tensor if weight.expert is None else mesh.expert_tensor
            shape = tuple(size // axis.size if at == weight.split else size for at, size in enumerate(weight.shape))
            yield (layout := ShardLayout(weight, filled[holder], shape, ShardIndex(axis.rank, axis.size))), holder
            filled[holder] += layout.size


def _local_weights(model: Transformer, weights: Sequence[Weight]) -> Iterator[tuple[Weight, object]]:
    experts, axis = model.builder.model.experts, model.builder.mesh.expert
    parameters = dict(model.named_parameters())
    for weight in weights:
        if weight.layer is None:
            # On a later stage, a tied head is a copy of the embedding.
            is_tied = weight.name == EMBEDDING and model.builder.model.tied_head
            names = [weight.parameter, *["output_layer.weight"] * is_tied]
            yield from ((weight, parameters[name]) for name in names if name in parameters)
        elif weight.layer in model.layers and (
            experts is None or weight.expert is None or weight.expert * axis.size // experts.count == axis.rank
        ):
            owner, _, name = weight.parameter.rpartition(".")
            holder = holder_of(model.layers[weight.layer].get_submodule(owner), name)
            assert holder is not None, f"the layers have no {weight.parameter}"
            yield weight, holder


def holder_of(module: nn.Module, name: str = "weight") -> nn.Parameter | QuantisedWeight | None:
    """The module's parameter of that name, or the quantised matrix that has taken its place."""
    if isinstance(module, Linear) and module.quantised and name == "weight":
        return module.quantised
    return dict(module.named_parameters(recurse=False)).get(name)
