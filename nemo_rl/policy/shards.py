"""This rank's part of each tensor in the weight table, as a view into the parameter that holds it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from nemo_rl.models.table import EMBEDDING, Weight
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.refit.plan import ShardIndex

_BOUND = "shards_in_weight_table"


@dataclass(frozen=True, eq=False)
class Shard:
    weight: Weight
    parameter: nn.Parameter
    start: int  # in the flattened parameter, where the shard is contiguous
    shape: tuple[int, ...]
    part: ShardIndex

    @property
    def size(self) -> int:
        return self.weight.size // self.part.count

    @property
    def offsets(self) -> tuple[int, ...]:
        """Of its first element, in the whole tensor."""
        return tuple(self.part.index * size if axis == self.weight.split else 0 for axis, size in enumerate(self.shape))

    @property
    def region(self) -> tuple[slice, ...]:
        return tuple(slice(offset, offset + size) for offset, size in zip(self.offsets, self.shape, strict=True))

    @property
    def data(self) -> Tensor:
        return self.within(self.parameter.data)

    def within(self, like_parameter: Tensor) -> Tensor:
        return like_parameter.view(-1)[self.start : self.start + self.size].view(self.shape)

    def overlap(self, span: range) -> range:
        """The elements of the flattened shard that lie in this span of the flattened parameter."""
        return range(max(span.start - self.start, 0), min(span.stop - self.start, self.size))

    def places(self, elements: Tensor) -> Tensor:
        """Where these elements of the flattened shard are in the flattened whole tensor."""
        unbroken = math.prod(self.shape[self.weight.split or 0 :])
        return elements + (elements // unbroken * (self.part.count - 1) + self.part.index) * unbroken


def shards_of(parameter: nn.Parameter) -> list[Shard]:
    return [Shard(weight, parameter, *place) for weight, *place in vars(parameter)[_BOUND]]


def bind(model: Transformer, weights: Sequence[Weight]) -> list[Shard]:
    """Also marks each parameter for Megatron's gradient reductions, and freezes what the table freezes."""
    mesh, filled, shards = model.blueprint.mesh, Counter[nn.Parameter](), []
    contents = defaultdict[nn.Parameter, list[tuple[object, ...]]](list)
    for weight, parameter in _placed(model, weights):
        axis = Axis() if weight.split is None else mesh.tensor if weight.expert is None else mesh.expert_tensor
        shape = tuple(size // axis.size if index == weight.split else size for index, size in enumerate(weight.shape))
        shards.append(Shard(weight, parameter, filled[parameter], shape, ShardIndex(axis.rank, axis.size)))
        # Not the shard itself: in a cycle, the parameter's memory would wait for the garbage collector.
        contents[parameter].append((weight, filled[parameter], shape, shards[-1].part))
        filled[parameter] += shards[-1].size

        parameter.requires_grad_(weight.is_trained(model.blueprint.config.freeze_moe_router))
        vars(parameter).update(
            {_BOUND: contents[parameter]},
            tensor_model_parallel=weight.split is not None,
            sequence_parallel=weight.split is None,  # each tensor rank has the gradient of its own rows only
            allreduce=weight.expert is None,  # an expert's replicas are in a group of their own
        )
    # An adapter is bound after its base, whose parameters then have their marks.
    unbound = (own for own in model.named_parameters() if own[1] in filled or _BOUND not in vars(own[1]))
    uncovered = [name for name, parameter in unbound if filled[parameter] != parameter.numel()]
    assert not uncovered, f"the weight table and the layers disagree on {uncovered}"
    return shards


def _placed(model: Transformer, weights: Sequence[Weight]) -> Iterator[tuple[Weight, nn.Parameter]]:
    experts, axis = model.blueprint.model.experts, model.blueprint.mesh.expert
    own = dict(model.named_parameters())
    for weight in weights:
        if weight.layer is None:
            # On a later stage, a tied head is a copy of the embedding.
            is_tied = weight.name == EMBEDDING and model.blueprint.model.tied_head
            names = [weight.parameter, *["output_layer.weight"] * is_tied]
            yield from ((weight, own[name]) for name in names if name in own)
        elif weight.layer in model.layers and (
            experts is None or weight.expert is None or weight.expert * axis.size // experts.count == axis.rank
        ):
            yield weight, model.layers[weight.layer].get_parameter(weight.parameter)
