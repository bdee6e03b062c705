"""The order in which an engine worker gets its tensors.

Under LoRA, vLLM keeps each tensor until its module is complete. So the tensors that an engine fuses, a `Weight.unit`,
arrive together. Inside a unit, the ranks that hold its tensors alternate. Units follow the trainer's pipeline stages,
and workers start at different stages, so that every stage sends in every round.
"""

from collections import defaultdict

import numpy as np

from nemo_rl.refit.table import Integers, Inventory, KeptShards, numbered


class LoadOrder:
    def __init__(self, inventory: Inventory) -> None:
        weights, self._bytes = inventory.weights, inventory.tensor_bytes
        _, self._unit = numbered(weight.unit for weight in weights)
        blocks, block = numbered(weight.unit if weight.layer is None else weight.layer for weight in weights)
        group = inventory.group[inventory.table.first_piece[:-1]]

        groups_of = defaultdict[int, set[int]](set)
        by_piece = np.repeat(block, np.diff(inventory.table.first_piece)).astype(np.int64)
        for pair in np.unique(by_piece * len(inventory.members) + inventory.group).tolist():
            groups_of[pair // len(inventory.members)].add(pair % len(inventory.members))
        ranks = [np.flatnonzero(inventory.is_member[:, list(groups_of[n])].any(1)) for n in range(len(blocks))]
        self.stages = inventory.ranks // max(map(len, ranks), default=1)

        sent, sent_before = dict[tuple[int, int], int](), []
        holder = inventory.members[group, 0].tolist()
        for key, size in zip(zip(self._unit.tolist(), holder, strict=True), self._bytes.tolist(), strict=True):
            sent_before.append(before := sent.get(key, 0))
            sent[key] = before + size
        first_rank = np.array([own[0] for own in ranks], np.int64)[block]
        self._position: Integers = np.argsort(np.lexsort((np.array(sent_before), self._unit, first_rank)))

    def of(self, shards: KeptShards) -> tuple[KeptShards, list[int]]:
        """The shards in order, and for each stage the row at which a worker may start, which begins a unit."""
        shards = shards[np.argsort(self._position[shards.tensors])]
        sizes = self._bytes[shards.tensors] // shards.count
        units = np.flatnonzero(np.diff(self._unit[shards.tensors], prepend=-1))
        shares = sizes.sum() * np.arange(self.stages) // self.stages
        distances = np.abs((sizes.cumsum() - sizes)[units, None] - shares)
        return shards, units[distances.argmin(0)].tolist() if len(units) else [0] * self.stages
