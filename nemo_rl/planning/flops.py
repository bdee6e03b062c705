"""The FLOPs of a model's layers. A run's MFU and the time model both count from these."""

from collections.abc import Callable
from dataclasses import dataclass

from nemo_rl.models.architecture import GroupedAttention
from nemo_rl.models.model import Model
from nemo_rl.models.table import Weight


@dataclass(frozen=True)
class LayerSize:
    """A layer in elements. Equal layers compare equal."""

    dense: int
    expert: int  # of one expert
    used: int  # the weights that a token is multiplied with, without the indexer's
    outputs: int  # the values that those products give for a token
    per_key: int  # multiplications for a query and a key, over all heads; 0 in a recurrent layer
    most_keys: int  # that a query attends to
    is_sparse: bool
    per_indexed_key: int  # as `per_key`, in the indexer; 0 if the layer reuses a selection

    @classmethod
    def of(cls, model: Model, layer: int) -> "LayerSize":
        shape, weights = model.architecture, model.outline[layer]
        attention, indexer, experts = shape.attention, shape.indexer, shape.experts_in(layer)
        if isinstance(attention, GroupedAttention):
            width = 2 * attention.head_dim
        else:
            width = attention.nope_dim + attention.rope_dim + attention.value_dim

        def uses(weight: Weight) -> int:
            return experts.per_token if experts and weight.expert is not None else ".indexer." not in weight.name

        attends = shape.has_attention(layer) and not shape.linear_attention_in(layer)
        return cls(
            dense=sum(weight.size for weight in weights if weight.expert is None),
            expert=sum(weight.size for weight in weights if weight.expert is not None),
            used=sum(uses(weight) * weight.size for weight in weights),
            outputs=sum(uses(weight) * weight.shape[0] for weight in weights if weight.is_projection),
            per_key=attention.heads * width * attends,
            most_keys=shape.window_in(layer) or (indexer.top_k if indexer else shape.context),
            is_sparse=bool(indexer) and attends,
            per_indexed_key=indexer.heads * indexer.head_dim // indexer.pool
            if indexer and layer in indexer.layers
            else 0,
        )


class Flops:
    """Counts forward and backward over the computed tokens, without recomputation, the indexer or recurrences."""

    def __init__(self, model: Model) -> None:
        shape = model.architecture
        self.layers = [LayerSize.of(model, layer) for layer in range(shape.num_layers)]
        self.head = shape.vocab_size * shape.hidden_size * (not shape.score_head)
        self.per_weight = 4 if model.lora else 6  # a frozen matrix needs no weight gradient

    def of_training(self, tokens: float, labels: float, keys: Callable[[int], float]) -> float:
        """`keys(most)` is the sum over the tokens of the keys that each sees, if it sees at most `most`."""
        seen = {most: keys(most) for most in {layer.most_keys for layer in self.layers}}
        products = tokens * sum(layer.used for layer in self.layers) + labels * self.head
        return self.per_weight * products + 6 * sum(layer.per_key * seen[layer.most_keys] for layer in self.layers)
