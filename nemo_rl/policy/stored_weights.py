"""Stands in for the policy when a model only generates: it reads tensors from disk as a refit asks for them."""

from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.checkpointing.adapted import BASE_FINGERPRINT, AdaptedWeights, check_base_fingerprint, fingerprinted_weight
from nemo_rl.checkpointing.base import BaseWeights
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.distributed.process_group import Membership, join_process_group
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.models.lora import is_factor
from nemo_rl.models.table import Weight
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.refit.plan import ShardIndex
from nemo_rl.refit.source import WeightSource


class StoredWeights(WeightSource):
    def __init__(self, member: Membership, spec: PolicySpec, checkpoint: Path | None) -> None:
        super().__init__(member, join_process_group(member))
        wanted = {weight.name: weight for weights in spec.weight_sets.values() for weight in weights}
        self._local = dict(list(wanted.items())[member.rank :: member.ranks])
        factors = spec.model.lora.factors(self._local.values()) if spec.model.lora else []
        self._keys = {BASE_FINGERPRINT, *self._local, *(factor.name for factor in factors)}
        self._spec = spec
        self._base = BaseWeights(spec.model, spec.files, spec.seed, self.device)
        self._adapted = AdaptedWeights(self._base, self._read, getattr(torch, spec.config.precision))
        self.read_from(checkpoint)

    def read_from(self, checkpoint: Path | None) -> None:
        """A tensor that the checkpoint lacks comes from the starting weights."""
        self._stored = StoredTensors(checkpoint, self._keys) if checkpoint else None
        if self._stored and BASE_FINGERPRINT in self._stored.blocks:
            check_base_fingerprint(self._stored, self._base.read(fingerprinted_weight(self._spec.model))[0])

    def shard_indices(self) -> dict[str, ShardIndex]:
        return dict.fromkeys(self._local, ShardIndex(0, 1))

    def tensor(self, name: str) -> Tensor | QuantisedMatrix:
        weight, model = self._local[name], self._spec.model
        if model.lora and model.lora.merges(weight):
            return self._adapted.merged(weight)
        return self._base.held(weight) if model.form_of(weight) else self._read(weight)

    def _read(self, weight: Weight) -> Tensor:
        if self._stored and (is_factor(weight.name) or not self._spec.model.lora):
            return self._stored.read(weight.name)
        return self._spec.initial_value(weight, self.device)
