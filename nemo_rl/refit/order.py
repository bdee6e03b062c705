"""The order in which an engine worker gets its tensors.

Under LoRA, vLLM keeps each tensor until its module is complete. So the tensors that an engine fuses, a `Weight.unit`,
arrive together, and the ranks that hold them alternate only between units, or inside one.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from nemo_rl.models.table import Weight


def load_orders(weights: Sequence[Weight], holders: Mapping[str, list[list[int]]]) -> list[list[Weight]]:
    """One order for each pipeline stage that has experts. Each starts its experts with that stage's.

    A layer's experts can fill many rounds. With the senders spread over these orders, every stage is busy in each.
    """
    rank_of = {weight.name: holders[weight.name][0][0] for weight in weights}
    units: dict[str, list[Weight]] = {}
    for weight in weights:
        units.setdefault(weight.unit, []).append(weight)
    dense = _interleaved([unit for unit in units.values() if unit[0].expert is None], rank_of)
    layers = _interleaved([unit for unit in units.values() if unit[0].expert is not None], rank_of)
    stages = len({rank_of[layer[0].name] for layer in layers})
    layers = [list(chain(*_interleaved([[weight] for weight in layer], rank_of))) for layer in layers]
    return [list(chain(*dense, *layers[first:], *layers[:first])) for first in range(max(1, stages))]


def _interleaved(groups: list[list[Weight]], rank_of: dict[str, int]) -> list[list[Weight]]:
    """Sorts the groups so that the next always comes from the rank that has sent the least."""
    sent: Counter[int] = Counter()
    sent_before = {}
    for group in groups:
        sent_before[group[0].name] = sent[rank := rank_of[group[0].name]]
        sent[rank] += sum(weight.size for weight in group)
    return sorted(groups, key=lambda group: sent_before[group[0].name])
