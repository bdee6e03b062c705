"""The arguments and results of a policy rank. The driver imports this module, so it must not import Megatron."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nemo_rl.checkpointing.base import BaseWeights, Region, random_tensor
from nemo_rl.checkpointing.earlier_adapter import check_earlier_adapter
from nemo_rl.checkpointing.peft import holds_head, read_factor
from nemo_rl.config.schema.distillation import DistillationConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.models.lora import is_factor
from nemo_rl.models.model import Model
from nemo_rl.models.saved import AdapterFiles
from nemo_rl.models.table import HEAD, SCORE_HEAD, Weight
from nemo_rl.planning.policy import PolicyLayout
from nemo_rl.records.trajectory import Floats, TeacherLogprobs
from nemo_rl.refit.weight_sets import WeightSet, weight_sets_of

# Routing replay's statistics, summed over MoE layers: the tokens that the router would send elsewhere, and all tokens.
REPLAY_COUNTS = ("rerouted_tokens", "replayed_tokens")


@dataclass(frozen=True)
class PolicySpec:
    config: PolicyConfig
    model: Model
    layout: PolicyLayout
    files: dict[str, Path] | None  # None: random weights
    seed: int
    keeps_reference: bool
    resumes: bool = False  # a checkpoint will replace the starting weights
    adapter_file: Path | None = None  # the PEFT adapter to start from
    distillation: "DistillationSpec | None" = None

    def __post_init__(self) -> None:
        check_earlier_adapter(self.files, self.model, self.config.precision)

    @property
    def continues_adapter(self) -> bool:
        """Whether the adapter starts as an earlier run's, which is then a part of the reference model."""
        return isinstance(self.files, AdapterFiles) and not self.files.is_merged

    @property
    def weight_sets(self) -> dict[WeightSet, list[Weight]]:
        return weight_sets_of(self.model, drafts=self.config.generation.drafts_with_mtp)

    def held_value(self, weight: Weight, device: torch.device, region: Region = ()) -> Tensor | QuantisedMatrix:
        """As `initial_value`, but a matrix of a quantised base is not dequantised."""
        if self.model.form_of(weight):
            return BaseWeights(self.model, self.files, self.seed, device).held(weight, region)
        return self.initial_value(weight, device, region)

    def initial_value(self, weight: Weight, device: torch.device, region: Region = ()) -> Tensor:
        if weight.name == SCORE_HEAD and self.adapter_file and holds_head(self.adapter_file):
            return read_factor(self.adapter_file, weight, self.model)[region]
        if not is_factor(weight.name) or self.continues_adapter:
            files = None if weight.name == SCORE_HEAD and self.model.has_new_head else self.files
            return BaseWeights(self.model, files, self.seed, device).read(weight, region)
        if self.adapter_file:
            return read_factor(self.adapter_file, weight, self.model)[region]
        peft, (outputs, inputs) = self.config.megatron_cfg.peft, weight.shape
        variances = {"zero": 0, "normal": 0.02**2, "xavier": 2 / (inputs + outputs), "kaiming": 1 / (3 * inputs)}
        method = peft.lora_A_init_method if ".lora_A." in weight.name else peft.lora_B_init_method
        return random_tensor(weight.name, weight.shape, self.seed, variances[method] ** 0.5, device)[region]

    @property
    def unused_weights(self) -> list[Weight]:
        """Stored tensors that the policy does not hold. A tied head's copy would go stale, and is dropped."""
        held = {weight.name for weight in self.model.weights_with_mtp(self.config.megatron_cfg.mtp_num_layers)}
        return [w for w in self.model.table if w.name in (self.files or ()) and w.name not in held and w.name != HEAD]


@dataclass(frozen=True)
class DistillationSpec:
    config: DistillationConfig
    teachers: tuple[PolicySpec, ...]


@dataclass(frozen=True)
class Update:
    grad_norm: float  # before clipping
    lr: float
    wd: float


@dataclass
class PassResult:
    logprobs: dict[int, Floats] = field(default_factory=dict)  # by sample; a score head gives its values here
    statistics: dict[str, float] = field(default_factory=dict)
    teacher_logprobs: dict[int, TeacherLogprobs] = field(default_factory=dict)  # by sample

    def add(self, other: "PassResult") -> None:
        """Both may have parts of one split tree. Each part has 0 for the labels of the others."""
        for sample, values in other.logprobs.items():
            self.logprobs[sample] = self.logprobs[sample] + values if sample in self.logprobs else values
        for sample, answer in other.teacher_logprobs.items():
            if earlier := self.teacher_logprobs.get(sample):
                answer = TeacherLogprobs(answer.teacher, tuple(map(np.add, earlier.parts, answer.parts)))
            self.teacher_logprobs[sample] = answer
        for name, value in other.statistics.items():
            combine = min if name.endswith("_min") else max if name.endswith("_max") else sum
            self.statistics[name] = combine([self.statistics[name], value]) if name in self.statistics else value
