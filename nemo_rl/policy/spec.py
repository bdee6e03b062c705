"""What a policy rank is told, and what it answers. The driver imports this, and never Megatron."""

from dataclasses import dataclass, field
from pathlib import Path

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.model import Model
from nemo_rl.models.table import HEAD
from nemo_rl.planning.policy import PolicyLayout
from nemo_rl.records.trajectory import Floats


@dataclass(frozen=True)
class PolicySpec:
    config: PolicyConfig
    model: Model
    layout: PolicyLayout
    files: dict[str, Path] | None  # None: random weights
    seed: int
    keeps_reference: bool
    resumes: bool = False  # a checkpoint will replace the starting weights

    @property
    def carried_files(self) -> dict[str, Path]:
        """Of the stored tensors that the policy does not hold. A tied head's copy would go stale, and is dropped."""
        held = {weight.name for weight in self.model.weights_with_mtp(self.config.megatron_cfg.mtp_num_layers)}
        return {name: file for name, file in (self.files or {}).items() if name not in held and name != HEAD}


@dataclass(frozen=True)
class Update:
    grad_norm: float  # before clipping
    lr: float
    wd: float


@dataclass
class PassResult:
    logprobs: dict[int, Floats] = field(default_factory=dict)  # by sample
    statistics: dict[str, float] = field(default_factory=dict)

    def add(self, other: "PassResult") -> None:
        self.logprobs |= other.logprobs
        for name, value in other.statistics.items():
            combine = min if name.endswith("_min") else max if name.endswith("_max") else sum
            self.statistics[name] = combine([self.statistics[name], value]) if name in self.statistics else value
