"""Finding the base that an adapter was trained on, and measuring how much of the adapter survives a merge."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nemo_rl.checkpointing.adapted import AdaptedWeights, check_base_fingerprint, fingerprinted_weight
from nemo_rl.checkpointing.base import BaseWeights
from nemo_rl.checkpointing.checkpoint import Checkpoint
from nemo_rl.checkpointing.fp8 import dequantise, quantise
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.config.schema.algorithms import algorithm_of
from nemo_rl.config.tree import walk
from nemo_rl.errors import UserError
from nemo_rl.models.base_precision import read_quantisation
from nemo_rl.models.fp8 import can_be_fp8
from nemo_rl.models.model import Model
from nemo_rl.models.quantised import Form, Quantisation
from nemo_rl.models.saved import BASE_PRECISION, find_saved
from nemo_rl.models.stored import find_tensors
from nemo_rl.models.table import Weight
from nemo_rl.models.targets import PEFT, merged_units

_SAMPLED_MATRICES = 256  # GLM-5 adapts 39,000, which take hours to read


@dataclass(frozen=True)
class AdapterBase:
    """The base model of a checkpoint's adapter, according to the recipe that trained it."""

    checkpoint: Checkpoint
    moved_to: str | None  # --base

    @property
    def name(self) -> str:
        return self.moved_to or self.checkpoint.base_name()

    @property
    def is_random(self) -> bool:
        return not self.moved_to and bool(self._settings.get("policy.random_init"))

    @property
    def overrides(self) -> dict[str, Any]:
        return dict(self._settings["policy.hf_config_overrides"] or {})

    @property
    def base_precision(self) -> Form | None:
        return self._settings.get(BASE_PRECISION)

    def was_quantised(self, model: Model) -> bool:
        """Whether this run, or one whose adapter it went on with, quantised the base as it loaded."""
        stages = saved.lineage() if not self.is_random and (saved := find_saved(self.name)) else []
        form = next(filter(None, [self.base_precision, *(stage.base_precision for stage in stages)]), None)
        return bool((held := self._quantisation(form, model)) and not held.is_published)

    def merged_modules(self, model: Model) -> frozenset[str]:
        """The targets that the trainer and the engines added to the base's weights."""
        assert model.lora
        targets = list(filter(model.lora.adapts, model.served_outline))
        units = merged_units(self._settings.get(f"{PEFT}.merged_modules") or (), targets, model.served_outline)
        return frozenset(weight.module for weight in targets if weight.unit in units)

    def open(self, model: Model, stored: StoredTensors) -> AdaptedWeights:
        # A score head comes from the checkpoint, whether or not the base has one.
        model = replace(
            model, cut_short="num_hidden_layers" in self.overrides, has_new_head=model.architecture.score_head
        )
        model = replace(model, quantisation=self._quantisation(self.base_precision, model))
        if self.is_random:
            on_gpu = self._settings.get("cluster.gpus_per_node") and torch.cuda.is_available()
            seed = int(self._settings[f"{algorithm_of(self._settings)}.seed"])
            base = BaseWeights(model, None, seed, torch.device("cuda" if on_gpu else "cpu"))
        else:
            with self._needing_base():
                base = BaseWeights(model, find_tensors(self.name, model), 0, torch.device("cpu"))
        check_base_fingerprint(stored, base.read(fingerprinted_weight(model))[0])
        return AdaptedWeights(
            base, lambda factor: stored.read(factor.name), getattr(torch, self._settings["policy.precision"])
        )

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return dict(walk(self.checkpoint.settings()))

    def _quantisation(self, form: Form | None, model: Model) -> Quantisation | None:
        name = None if self.is_random or not form else self.name
        with self._needing_base():
            return read_quantisation(form, name, model.architecture, model.lora) if form else None

    @contextmanager
    def _needing_base(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(
                f"{error}\n  This export needs the adapter's base. Say where it is with --base, "
                "or write only the adapter with --adapter."
            ) from None


def share_kept(adapted: AdaptedWeights, fp8: bool, rounded_in_training: frozenset[str]) -> float:
    """The share of an adapter's change that survives merging. A small change rounds back to the base's value."""
    model = adapted.base.model
    assert model.lora
    targets = [w for w in model.weights if model.lora.adapts(w) and (fp8 or w.module not in rounded_in_training)]

    def as_written(weight: Weight, tensor: Tensor) -> Tensor:
        return dequantise(*quantise(tensor)) if fp8 and can_be_fp8(weight) else tensor.float()

    kept = whole = 0.0
    for weight in random.Random(0).sample(targets, min(_SAMPLED_MATRICES, len(targets))):
        before, change = adapted.parts(weight)
        assert change is not None
        after = (change + before).to(before.dtype)
        if weight.module in rounded_in_training:
            change = after.float() - before.float()
        kept += float(((as_written(weight, after) - as_written(weight, before)) * change).sum())
        whole += float(change.square().sum())
    return kept / whole if whole else 1
