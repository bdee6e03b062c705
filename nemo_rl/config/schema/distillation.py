from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from nemo_rl.config.schema.layout import LayoutConfig
from nemo_rl.config.schema.section import Section, inert, switched_off, with_known_home

DISTILLATION = "on_policy_distillation"
TEACHERS = f"{DISTILLATION}.teacher_model_by_agent_name"


ModelName = Annotated[str, AfterValidator(with_known_home)]  # a folder or a Hub name


class TeacherConfig(LayoutConfig):
    """A teacher spans all of the policy's ranks, in its own layout."""

    precision: Annotated[
        Literal["bfloat16", "float32"] | None, BeforeValidator(lambda name: "bfloat16" if name == "bf16" else name)
    ] = None
    """The teacher computes in this precision. Null means the policy's, and `bf16` means `bfloat16`."""
    micro_batch_size: PositiveInt | None = None
    """One forward pass on one rank holds this many full-length sequences. Null follows the policy's setting."""
    hf_config_overrides: dict[str, Any] | None = None
    """These values are merged into the teacher's `config.json`."""
    model_family: str | None = None
    """As `policy.model_family`, for the teacher."""
    tokenizer_name: ModelName | None = None
    """This names the teacher's tokenizer if its folder has none. It is only compared with the policy's tokenizer."""
    random_init: bool = False
    """Give the teacher seeded random weights, to try a recipe out."""


class DistillationConfig(Section):
    is_optional = True

    enabled: bool = False
    """Teachers score the policy's responses, and the loss includes the KL divergence between policy and teacher."""
    teacher_model_by_agent_name: dict[str, ModelName] = Field(default={})
    """This maps an environment's name to the Hub name or folder of the teacher that scores its responses."""
    default_teacher_alias: str | None = None
    """This entry of `teacher_model_by_agent_name` teaches in the environments that have no entry."""
    strict_agent_name_match: bool = False
    """Require an entry in `teacher_model_by_agent_name` for every environment, and use no default teacher."""
    default_teacher_cfg: TeacherConfig
    teacher_overrides: dict[str, TeacherConfig] = Field(default={})
    """This maps a teacher's entry to the keys of `default_teacher_cfg` that differ for that teacher."""

    kl_over: Literal["sampled_token", "top_k", "vocabulary"] = "sampled_token"
    """The KL at each position is taken over the sampled token, the teacher's top-k tokens or the whole vocabulary."""
    kl_type: Literal["reverse", "forward", "mixed"] = "reverse"
    """`reverse` is KL(policy, teacher), and `forward` is KL(teacher, policy). `sampled_token` allows only `reverse`."""
    mixed_kl_weight: float = Field(default=0.5, ge=0, le=1)
    """With `kl_type: mixed`, the forward KL has this weight and the reverse KL has the rest."""
    topk_logits_k: PositiveInt = 64
    """With `kl_over: top_k`, this many tokens are compared. All other tokens together count as one more."""
    kl_weight: PositiveFloat = 1.0
    """This weighs the KL divergence from the teacher against the advantage that comes from the reward."""

    deduplicate_shared_teacher_checkpoints: Any = inert("entries with the same model and settings always share it")
    non_colocated_teachers: Any = switched_off("teachers share the policy's devices; see `default_teacher_cfg`")

    @property
    def forward_share(self) -> float:
        return {"reverse": 0.0, "forward": 1.0, "mixed": self.mixed_kl_weight}[self.kl_type]

    def alias_for(self, environment: str) -> str | None:
        """The entry of `teacher_model_by_agent_name` that teaches in an environment."""
        fallback = None if self.strict_agent_name_match else self.default_teacher_alias
        return next((name for name in (environment, fallback) if name in self.teacher_model_by_agent_name), None)
