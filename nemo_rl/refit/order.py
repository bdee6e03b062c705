"""The order in which a worker gets its tensors.

Under LoRA, vLLM keeps each tensor until its module is whole. So what an engine fuses arrives together, and the ranks
that send take turns only between such units, or inside one.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from nemo_rl.models.table import Weight


def load_orders(weights: Sequence[Weight], holders: Mapping[str, list[list[int]]]) -> list[list[Weight]]:
    """One for each pipeline stage that has experts, starting with its own.

    A layer's experts can fill many rounds. With the outlets spread over these orders, every stage sends in each.
    """
    senders = {weight.name: holders[weight.name][0][0] for weight in weights}
    units: dict[str, list[Weight]] = {}
    for weight in weights:
        units.setdefault(weight.unit, []).append(weight)
    dense = _flat(_taking_turns([unit for unit in units.values() if unit[0].expert is None], senders))
    layers = _taking_turns([unit for unit in units.values() if unit[0].expert is not None], senders)
    stages = len({senders[layer[0].name] for layer in layers})
    layers = [_flat(_taking_turns([[weight] for weight in layer], senders)) for layer in layers]
    return [dense + _flat(layers[first:] + layers[:first]) for first in range(max(1, stages))]


def _taking_turns(groups: list[list[Weight]], senders: dict[str, int]) -> list[list[Weight]]:
    """The next group is always that of the rank which has sent the least."""
    sent: Counter[int] = Counter()
    turns = {}
    for group in groups:
        turns[group[0].name] = sent[sender := senders[group[0].name]]
        sent[sender] += sum(weight.size for weight in group)
    return sorted(groups, key=lambda group: turns[group[0].name])


def _flat(groups: list[list[Weight]]) -> list[Weight]:
    return [weight for group in groups for weight in group]
