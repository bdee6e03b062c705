import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from nemo_rl.config.schema.section import Section, inert, switched_off

DISTILLATION = "on_policy_distillation"
TEACHERS = f"{DISTILLATION}.teacher_model_by_agent_name"


def _has_a_home(name: str) -> str:
    if os.path.expanduser(name).startswith("~"):  # noqa: PTH111
        raise ValueError("A path that starts with ~name needs a user of that name; a home folder is ~/")
    return name


Name = Annotated[str, AfterValidator(_has_a_home)]  # of a folder, or on the Hub


class TeacherConfig(Section):
    tensor_model_parallel_size: PositiveInt = 1
    """A teacher spans all of the policy's ranks, in a layout of its own."""
    pipeline_model_parallel_size: PositiveInt = 1
    num_layers_in_first_pipeline_stage: PositiveInt | None = None
    num_layers_in_last_pipeline_stage: PositiveInt | None = None
    context_parallel_size: PositiveInt = 1
    expert_model_parallel_size: PositiveInt = 1
    expert_tensor_parallel_size: PositiveInt = 1
    precision: Annotated[
        Literal["bfloat16", "float32"] | None, BeforeValidator(lambda name: "bfloat16" if name == "bf16" else name)
    ] = None
    """Null: the policy's. `bf16` is `bfloat16`."""
    micro_batch_size: PositiveInt | None = None
    """Full sequences in one pass on one rank. Null: as in the policy's passes without gradients."""
    hf_config_overrides: dict[str, Any] | None = None
    """Merged into the teacher's `config.json`."""
    tokenizer_name: Name | None = None
    """The teacher's tokenizer, if its folder has none. It is only compared with the policy's."""
    random_init: bool = False
    """Seeded random weights, to try a recipe out."""


class DistillationConfig(Section):
    is_optional = True

    enabled: bool = False
    """Teachers score the policy's responses, and the loss has the KL divergence from them."""
    teacher_model_by_agent_name: dict[str, Name] = Field(default={})
    """A Hub name or a folder, by the name of the environment whose responses it scores."""
    default_teacher_alias: str | None = None
    """The entry that teaches in the environments which have none."""
    strict_agent_name_match: bool = False
    """Every environment must have its own entry."""
    default_teacher_cfg: TeacherConfig
    teacher_overrides: dict[str, TeacherConfig] = Field(default={})
    """By entry: the keys of `default_teacher_cfg` that differ for it."""

    kl_over: Literal["sampled_token", "top_k", "vocabulary"] = "sampled_token"
    """What is compared at each position: the token that was sampled, the teacher's likeliest, or all."""
    kl_type: Literal["reverse", "forward", "mixed"] = "reverse"
    """`reverse` is KL(policy, teacher), and the only one that the sampled token can estimate."""
    mixed_kl_weight: float = Field(default=0.5, ge=0, le=1)
    """The forward KL's share of `mixed`."""
    topk_logits_k: PositiveInt = 64
    """For `top_k`. All other tokens count as one more."""
    kl_weight: PositiveFloat = 1.0
    """Of the KL divergence, beside the reward's advantage."""

    deduplicate_shared_teacher_checkpoints: Any = inert("entries with the same model and settings always share it")
    non_colocated_teachers: Any = switched_off("teachers share the policy's devices; see `default_teacher_cfg`")

    @property
    def forward_share(self) -> float:
        return {"reverse": 0.0, "forward": 1.0, "mixed": self.mixed_kl_weight}[self.kl_type]

    def alias_for(self, environment: str) -> str | None:
        """The entry that teaches there."""
        fallback = None if self.strict_agent_name_match else self.default_teacher_alias
        return next((name for name in (environment, fallback) if name in self.teacher_model_by_agent_name), None)

    def overrides_of(self, alias: str) -> dict[str, Any]:
        own = self.teacher_overrides.get(alias)
        return own.model_dump(exclude_unset=True) if own else {}
