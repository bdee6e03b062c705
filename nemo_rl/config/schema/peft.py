from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from nemo_rl.config.schema.section import Section, inert, only

Names = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names or []),
    Field(max_length=256),
]


class PeftConfig(Section):
    is_optional = True

    enabled: bool = False
    """Train a LoRA adapter on a frozen base model."""
    target_modules: Names = ()
    """Adapt these modules, by Hugging Face or Megatron name, with `*` for any text. Empty means `all-linear`."""
    exclude_modules: Names = ()
    """Do not adapt these modules, even if `target_modules` matches them."""
    merged_modules: Names = ()
    """Adapt these modules too, but send them to the engine as merged weights, because it cannot adapt them."""
    dim: int = Field(default=8, ge=1, le=512)
    """This is the adapter's rank."""
    alpha: PositiveFloat = 32
    """The adapter's output is scaled by `alpha / dim`."""
    expert_layout: Literal["per_expert", "shared_outer"] = "per_expert"
    """With `shared_outer`, the experts of a MoE layer share the LoRA factor that faces the hidden state."""
    lora_A_init_method: Literal["xavier", "kaiming", "normal"] = "xavier"
    lora_B_init_method: Literal["zero", "xavier", "kaiming", "normal"] = "zero"
    restore_from: str | None = None
    """Start from the PEFT adapter in this folder, or with this Hub name."""
    base_precision: Literal["fp8", "int4", "nf4", "mxfp4"] | None = None
    """Hold the frozen base's matrices in this form. A quantised checkpoint needs the form that it is stored in."""

    dropout: Any = only(0, "dropout is not implemented, since the sampler has none")
    lora_dtype: Any = only(None, "adapters are kept in float32, and compute in `policy.precision`")
    dropout_position: Any = inert("there is no dropout")
    a2a_experimental: Any = inert("it only reorders work")
