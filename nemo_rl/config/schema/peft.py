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
    """Train a LoRA adapter on a frozen base."""
    target_modules: Names = ()
    """Hugging Face or Megatron names, with `*` for any text. Empty means `all-linear`."""
    exclude_modules: Names = ()
    merged_modules: Names = ()
    """Further targets that the engine cannot adapt, and gets as merged weights."""
    dim: int = Field(default=8, ge=1, le=512)
    """The rank."""
    alpha: PositiveFloat = 32
    """The adapter's output is scaled by `alpha / dim`."""
    expert_layout: Literal["per_expert", "shared_outer"] = "per_expert"
    """With `shared_outer`, a layer's experts share the factor on the hidden side."""
    lora_A_init_method: Literal["xavier", "kaiming", "normal"] = "xavier"
    lora_B_init_method: Literal["zero", "xavier", "kaiming", "normal"] = "zero"
    restore_from: str | None = None
    """A PEFT adapter to start from: a folder, or a Hub name."""

    dropout: Any = only(0, "dropout is not implemented, since the sampler has none")
    lora_dtype: Any = only(None, "adapters are kept in float32, and compute in `policy.precision`")
    dropout_position: Any = inert("there is no dropout")
    a2a_experimental: Any = inert("it only reorders work")
