from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from nemo_rl.config.schema.section import Inert, Section, follows, inert, only

OptimizerName = Literal["adam", "muon", "sgd", "signsgd", "majority_signsgd"]
Rule = Literal["adam", "muon", "sgd", "sign"]
StateType = Literal["float32", "bfloat16"]
# The optimizers that read the keys with each prefix. The first prefix that matches decides.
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
    optimizer: Annotated[OptimizerName, BeforeValidator(_current_name)] = "adam"
    """[Optimizers](algorithm.md#optimizers) describes each optimizer. Megatron's name `dist_muon` means `muon`."""
    lr: NonNegativeFloat = 5e-6
    min_lr: NonNegativeFloat = 5e-7
    """A decaying schedule ends at this learning rate."""
    weight_decay: NonNegativeFloat = 0.01
    """Weight decay applies to every trained weight except norms and biases."""
    decoupled_weight_decay: bool | None = None
    """True shrinks the weights, as AdamW does. False adds the decay to the gradient. Null is false only for `sgd`."""
    cautious_weight_decay: bool = False
    """Decay an element only where the update does not move it away from 0."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    adam_eps: PositiveFloat = 1e-8
    sgd_momentum: float = Field(default=0.9, ge=0, lt=1)
    """With 0, SGD keeps no momentum buffer."""
    muon_momentum: float = Field(default=0.95, ge=0, lt=1)
    muon_nesterov: bool = False
    muon_scale_mode: Literal["spectral", "shape_scaling", "unit_rms_norm"] = "spectral"
    """These scale the update by the square root of `max(rows, cols)`, of `max(1, rows / cols)` or of `rows / cols`."""
    muon_extra_scale_factor: PositiveFloat = 1.0
    """Muon's update is also multiplied by this. With `spectral`, 0.2 gives updates of about Adam's size."""
    muon_coefficient_type: Literal["quintic", "simple", "polar_express"] = "quintic"
    """This chooses the polynomials of the Newton-Schulz iteration. `simple` is what `torch.optim.Muon` uses."""
    muon_num_ns_steps: int = Field(default=5, ge=1, le=99)
    """Muon orthogonalises an update with this many Newton-Schulz steps."""
    muon_fp32_matmul_prec: Literal["highest", "high", "medium"] = "highest"
    """The Newton-Schulz iteration runs in float16 with `medium`, and otherwise in float32."""
    exp_avg_dtype: StateType = "float32"
    """Adam's first moment and Muon's and SGD's momentum are kept in this type. bfloat16 is rounded stochastically."""
    exp_avg_sq_dtype: StateType = "float32"
    """Adam's second moment is kept in this type."""
    clip_grad: NonNegativeFloat | None = follows("policy.max_grad_norm")
    """This is another name for `policy.max_grad_norm`."""
    use_distributed_optimizer: bool = True
    """Shard master weights and moments over the data-parallel ranks (ZeRO-1). An adapter's are never sharded."""
    optimizer_cpu_offload: bool = False
    """Keep the optimizer's state on the host between updates."""
    optimizer_offload_fraction: float = Field(default=0.0, ge=0, le=1)
    """With `optimizer_cpu_offload`, this fraction of the optimizer's state is kept on the host."""

    main_params_dtype: Any = only("float32", "master weights are float32, since most updates would vanish in less")
    muon_split_qkv: Any = only(True, "fused projections are always orthogonalised one by one")
    muon_tp_mode: Any = only("duplicated", "a matrix is always gathered and orthogonalised whole")
    muon_scalar_optimizer: Any = only("adam", "what is not a matrix always gets Adam")
    fp16: Any = only(False, "float16 training is not implemented")
    use_layer_wise_distributed_optimizer: Any = inert("Muon's matrices are always shared out among the ranks")
    bf16: Any = inert("`policy.precision` decides")
    params_dtype: Any = inert("`policy.precision` decides")
    use_precision_aware_optimizer: Any = inert("`exp_avg_dtype` and `exp_avg_sq_dtype` decide")

    @classmethod
    def unread(cls, name: str, values: dict[str, Any]) -> Inert | None:
        chosen = _current_name(values.get("optimizer", "adam"))
        readers = next((names for start, names in _READERS.items() if name.startswith(start)), None)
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
        if self.optimizer == "signsgd" or self.optimizer == "majority_signsgd":
            return "sign"
        return "adam" if self.optimizer == "muon" and not is_matrix else self.optimizer

    def moments(self, is_matrix: bool) -> tuple[StateType, ...]:
        """The types of a weight's optimizer state: the first moment or momentum, then the second moment."""
        count = {"adam": 2, "muon": 1, "sgd": int(self.sgd_momentum > 0), "sign": 0}[self.rule(is_matrix)]
        return (self.exp_avg_dtype, self.exp_avg_sq_dtype)[:count]

    def moment_bytes(self, is_matrix: bool) -> int:
        return sum(4 if dtype == "float32" else 2 for dtype in self.moments(is_matrix))
