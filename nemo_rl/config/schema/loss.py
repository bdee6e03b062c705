from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from nemo_rl.config.schema.section import Section, only

KlEstimator = Literal["k1", "k2", "k3"]


class LossConfig(Section):
    custom: str | None = None
    """[Your own loss](extending.md#your-own-loss), as `module.function` or `file.py:function`, in place of GRPO's."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `custom`."""
    token_level_loss: bool = True
    """Average over an update's tokens. Otherwise average within each response, then over responses."""
    ratio_clip_min: float = Field(default=0.2, ge=0)
    """The ratio is clipped below at 1 minus this."""
    ratio_clip_max: NonNegativeFloat = 0.2
    """The ratio is clipped above at 1 plus this."""
    ratio_clip_c: float | None = Field(default=None, gt=1)
    """Dual clip: caps the ratio of a response with a negative advantage."""
    sequence_level_importance_ratios: bool = False
    """GSPO: one ratio for each response."""
    use_cispo: bool = False
    """CISPO: the clipped ratio weighs the log-probability, and carries no gradient."""
    disable_ppo_ratio: bool = False
    """REINFORCE: no ratio at all."""
    force_on_policy_ratio: bool = False
    """States that a step is one update. The ratio is then always exactly 1."""

    reference_policy_kl_penalty: NonNegativeFloat = 0.01
    """Weight of the KL divergence from the starting weights; 0 keeps no reference model."""
    reference_policy_kl_type: KlEstimator = "k3"
    kl_input_clamp_value: PositiveFloat | None = 20.0
    kl_output_clamp_value: PositiveFloat | None = 10.0
    use_on_policy_kl_approximation: bool = False
    """Weigh the KL term by the policy's probability over the sampler's."""

    use_importance_sampling_correction: bool | None = None
    """Weigh the loss by the trainer's probability over the sampler's. Null: [wherever they differ](algorithm.md)."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """Outside the bounds, `tis` clamps a weight, `icepop` zeroes a token and `seq-mask-tis` a response."""
    truncated_importance_sampling_ratio: PositiveFloat | None = None
    """The upper bound."""
    truncated_importance_sampling_ratio_min: NonNegativeFloat | None = None
    """The lower bound; `tis` takes null as 0."""

    positive_example_nll_weight: NonNegativeFloat = 0.0
    """Weight of the negative log-likelihood of responses with a positive reward."""

    use_kl_in_reward: Any = only(False, "the KL penalty is a term of the loss")
