from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from nemo_rl.config.schema.section import Inert, Section, follows, inert, only

Name = Literal["adam", "muon", "sgd", "signsgd", "majority_signsgd"]
Rule = Literal["adam", "muon", "sgd", "sign"]
StateType = Literal["float32", "bfloat16"]
# By how a key's name starts, the optimizers that read it. The first that matches decides.
_READERS = {
    "adam_": ("adam", "muon"),
    "muon_": ("muon",),
    "sgd_": ("sgd",),
    "exp_avg_sq_": ("adam", "muon"),
    "exp_avg_": ("adam", "muon", "sgd"),
}


def _current_name(name: Any) -> Any:
    return "muon" if name == "dist_muon" else name


class OptimizerConfig(Section):
    optimizer: Annotated[Name, BeforeValidator(_current_name)] = "adam"
    """See [optimizers.md](optimizers.md). Megatron's `dist_muon` means `muon`."""
    lr: NonNegativeFloat = 5e-6
    min_lr: NonNegativeFloat = 5e-7
    """Where a decaying schedule ends."""
    weight_decay: NonNegativeFloat = 0.01
    """Norms and biases have none."""
    decoupled_weight_decay: bool | None = None
    """Shrink the weights, as AdamW does; false adds the decay to the gradient. Null: true, but false for `sgd`."""
    cautious_weight_decay: bool = False
    """Decay an element only where the update does not move it away from 0."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    adam_eps: PositiveFloat = 1e-8
    sgd_momentum: float = Field(default=0.9, ge=0, lt=1)
    """At 0, SGD keeps no momentum."""
    muon_momentum: float = Field(default=0.95, ge=0, lt=1)
    muon_nesterov: bool = False
    muon_scale_mode: Literal["spectral", "shape_scaling", "unit_rms_norm"] = "spectral"
    """Scale the update by the root of `max(rows, columns)`, of `max(1, rows / columns)` or of `rows / columns`."""
    muon_extra_scale_factor: PositiveFloat = 1.0
    """A further factor. With `spectral`, 0.2 gives updates of about Adam's size."""
    muon_coefficient_type: Literal["quintic", "simple", "polar_express"] = "quintic"
    """Newton-Schulz's polynomials. `simple` is `torch.optim.Muon`'s."""
    muon_num_ns_steps: int = Field(default=5, ge=1, le=99)
    muon_fp32_matmul_prec: Literal["highest", "high", "medium"] = "highest"
    """Newton-Schulz runs in float32, or with `medium` in float16."""
    exp_avg_dtype: StateType = "float32"
    """Of Adam's first moment, and of Muon's and SGD's momentum. bfloat16 is rounded stochastically."""
    exp_avg_sq_dtype: StateType = "float32"
    """Of Adam's second moment."""
    clip_grad: NonNegativeFloat | None = follows("policy.max_grad_norm")
    use_distributed_optimizer: bool = True
    """Shard master weights and moments over data-parallel ranks. An adapter's are small, and never sharded."""
    optimizer_cpu_offload: bool = False
    """Keep the optimizer's state on the host between updates."""
    optimizer_offload_fraction: float = Field(default=0.0, ge=0, le=1)
    """The share of it that goes there."""

    main_params_dtype: Any = only("float32", "master weights are float32, since most updates would vanish in less")
    muon_split_qkv: Any = only(True, "fused projections are always orthogonalised one by one")
    muon_tp_mode: Any = only("duplicated", "a matrix is always gathered and orthogonalised whole")
    muon_scalar_optimizer: Any = only("adam", "what is not a matrix always gets Adam")
    fp16: Any = only(False, "float16 training is not implemented")
    overlap_cpu_optimizer_d2h_h2d: Any = inert("it only reorders work")
    use_layer_wise_distributed_optimizer: Any = inert("Muon's matrices are always shared out among the ranks")
    bf16: Any = inert("`policy.precision` decides")
    params_dtype: Any = inert("`policy.precision` decides")
    use_precision_aware_optimizer: Any = inert("`exp_avg_dtype` and `exp_avg_sq_dtype` decide")

    @classmethod
    def unread(cls, name: str, values: dict[str, Any]) -> Inert | None:
        chosen = _current_name(values.get("optimizer", "adam"))
        readers = next((own for start, own in _READERS.items() if name.startswith(start)), None)
        return Inert(f"the optimizer is {chosen}") if readers and chosen not in readers else None

    @property
    def votes(self) -> bool:
        return self.optimizer == "majority_signsgd"

    @property
    def decouples_decay(self) -> bool:
        return self.optimizer != "sgd" if self.decoupled_weight_decay is None else self.decoupled_weight_decay

    @property
    def is_plain_adamw(self) -> bool:
        """Whether torch's fused kernel makes the update."""
        in_float32 = self.exp_avg_dtype == self.exp_avg_sq_dtype == "float32"
        return self.optimizer == "adam" and in_float32 and self.decouples_decay and not self.cautious_weight_decay

    def rule(self, is_matrix: bool) -> Rule:
        match self.optimizer:
            case "signsgd" | "majority_signsgd":
                return "sign"
            case "muon" if not is_matrix:
                return "adam"
            case name:
                return name

    def moments(self, is_matrix: bool) -> tuple[StateType, ...]:
        """The types of what is kept for a weight: the first moment or momentum, then the second moment."""
        count = {"adam": 2, "muon": 1, "sgd": int(self.sgd_momentum > 0), "sign": 0}[self.rule(is_matrix)]
        return (self.exp_avg_dtype, self.exp_avg_sq_dtype)[:count]

    def moment_bytes(self, is_matrix: bool) -> int:
        return sum(4 if dtype == "float32" else 2 for dtype in self.moments(is_matrix))
