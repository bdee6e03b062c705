from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from nemo_rl.config.schema.section import Section, only

KlEstimator = Literal["k1", "k2", "k3"]


class LossConfig(Section):
    custom: str | None = None
    """[Your own loss](extending.md#your-own-loss), as `module.function` or `file.py:function`, replaces GRPO's."""
    options: dict[str, Any] = Field(default_factory=dict)
    """These keyword arguments are passed to `custom`."""
    token_level_loss: bool = True
    """Average the loss over an update's tokens. Otherwise average it within each response, then over responses."""
    ratio_clip_min: NonNegativeFloat = 0.2
    """PPO's probability ratio is clipped below at 1 minus this value."""
    ratio_clip_max: NonNegativeFloat = 0.2
    """PPO's probability ratio is clipped above at 1 plus this value."""
    ratio_clip_c: float | None = Field(default=None, gt=1)
    """Dual-clip PPO caps the ratio at this value where the advantage is negative. Null turns that off."""
    sequence_level_importance_ratios: bool = False
    """Use GSPO, which has one ratio for each response: the geometric mean of its tokens' ratios."""
    use_cispo: bool = False
    """Use CISPO, in which the clipped ratio weighs the log-probability and carries no gradient."""
    disable_ppo_ratio: bool = False
    """Use REINFORCE, in which the loss is minus the advantage times the log-probability, with no ratio."""
    force_on_policy_ratio: bool = False
    """This asserts that each step is one update, so that the ratio is always exactly 1."""

    reference_policy_kl_penalty: NonNegativeFloat = 0.01
    """This weighs the KL penalty, the divergence from the starting weights. With 0, no reference model is kept."""
    reference_policy_kl_type: KlEstimator = "k3"
    """The KL penalty uses this one of Schulman's estimators."""
    kl_input_clamp_value: PositiveFloat | None = 20.0
    """The log-ratio between reference and policy is clamped to this magnitude before the KL is estimated."""
    kl_output_clamp_value: PositiveFloat | None = 10.0
    """Each token's KL estimate is clamped to this magnitude."""
    use_on_policy_kl_approximation: bool = False
    """Weigh each token's KL penalty by the policy's probability divided by the sampler's."""

    use_importance_sampling_correction: bool | None = None
    """Weigh the loss by the trainer's probability over the sampler's. Null means [where they differ](algorithm.md)."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """Beyond its bounds, `tis` clamps a weight, `icepop` masks the token, and `seq-mask-tis` masks the response."""
    truncated_importance_sampling_ratio: PositiveFloat | None = None
    """This is the upper bound on an importance weight."""
    truncated_importance_sampling_ratio_min: NonNegativeFloat | None = None
    """This is the lower bound on an importance weight. With `tis`, null means 0."""

    positive_example_nll_weight: NonNegativeFloat = 0.0
    """Add the negative log-likelihood of the responses that have a positive reward to the loss, with this weight."""

    use_kl_in_reward: Any = only(False, "the KL penalty is a term of the loss")
