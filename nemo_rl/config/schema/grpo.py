from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from nemo_rl.config.schema.asynchrony import AsyncGrpo
from nemo_rl.config.schema.section import Section, follows, inert, only


class RewardScaling(Section):
    is_optional = True

    enabled: bool = False
    """Clamp rewards to the source range, then map that linearly onto the target range."""
    source_min: float = 0.0
    source_max: float = 1.0
    target_min: float = 0.0
    target_max: float = 1.0


class RewardShaping(Section):
    is_optional = True

    enabled: bool = False
    """Penalise long responses, after scaling."""
    overlong_buffer_length: PositiveInt = 128
    """The penalty starts this many tokens before `max_response_length`."""
    overlong_buffer_penalty: NonNegativeFloat = 1.0
    """The penalty at `max_response_length`."""
    max_response_length: PositiveInt = follows("policy.max_total_sequence_length")
    stop_properly_penalty_coef: float | None = Field(default=None, ge=0, le=1)
    """When set, a truncated response's reward is multiplied by this, in place of the length penalty."""


class AdvantageEstimator(Section):
    name: Literal["grpo", "opd"] = "grpo"
    """With `opd`, rewards give no advantage, and the policy learns from its teachers alone."""
    custom: str | None = None
    """[Your own estimator](extending.md#your-own-advantage-estimator), as an import path, in place of GRPO's."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `custom`."""
    normalize_rewards: bool = follows("grpo.normalize_rewards")
    use_leave_one_out_baseline: bool = follows("grpo.use_leave_one_out_baseline")
    minus_baseline: Any = inert("it belongs to another estimator")


class RolloutDumps(Section):
    write_dir: str | None = None
    """Keep every step's rollouts here, in a Parquet file each."""
    with_trainer_logprobs: bool = True
    """Add what `nemo-rl diagnose` needs. It costs a forward pass a step, or two with routing replay."""
    generate_only: bool = False
    """Write dumps from the starting weights, and train nothing."""
    read_dir: str | None = None
    """Train on these dumps, and start no engine."""


class GrpoConfig(Section):
    num_prompts_per_step: PositiveInt = 32
    num_generations_per_prompt: PositiveInt = 16
    max_num_steps: PositiveInt = 1_000_000
    max_num_epochs: PositiveInt = 1
    """The run ends at whichever limit comes first."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """Seeds the order of prompts, sampling and random weights."""
    max_rollout_turns: PositiveInt = 1
    """An episode ends after this many responses, if its environment has not ended it."""
    async_grpo: Annotated[AsyncGrpo, BeforeValidator(lambda section: section or {})]
    nonfinite_gradient_window: PositiveInt = 10
    """An update whose gradient is not finite is skipped. A second within this many steps stops the run."""

    normalize_rewards: bool = True
    """Divide an advantage by the standard deviation of its baseline's rewards."""
    use_leave_one_out_baseline: bool = True
    """Compare a response with the others of its group, not with the whole group."""
    advantage_clip_low: float | None = None
    advantage_clip_high: float | None = None
    adv_estimator: AdvantageEstimator
    reward_scaling: RewardScaling
    reward_shaping: RewardShaping
    rollout_dumps: RolloutDumps
    overlong_filtering: bool = False
    """Leave truncated responses out of the loss. They still count in baselines."""
    seq_logprob_error_threshold: float | None = Field(default=None, gt=1)
    """Leave out a response whose mean `exp(abs(sampler - trainer))` is above this."""
    skip_reference_policy_logprobs_calculation: bool = False
    """States that there is no KL penalty. Without one the reference model is always skipped."""

    use_dynamic_sampling: bool = False
    """DAPO: train only on groups whose rewards differ, and sample until a step is full."""
    dynamic_sampling_max_gen_batches: PositiveInt = 10
    """The run stops if this many rounds do not fill a step."""
    batch_multiplier: float = Field(default=1, ge=1)
    """A round of dynamic sampling draws this many times `num_prompts_per_step`."""

    val_period: Annotated[NonNegativeInt, BeforeValidator(lambda steps: 0 if steps == -1 else steps)] = 10
    """Validate every this many steps; 0 or -1 for never."""
    val_start_at: int = -1
    """No periodic validation before this step."""
    val_at_start: bool = False
    val_at_end: bool = False
    max_val_samples: PositiveInt | None = 256
    """Validation uses this many prompts at most."""
    val_batch_size: PositiveInt | None = 256
    """Validation prompts in flight at once."""
    val_num_generations_per_prompt: PositiveInt = 1
    stop_at_validation_metric: Literal["accuracy", "reward", "pass_k", "avg_length"] | None = None
    """End the run once this validation metric reaches `stop_at_validation_threshold`."""
    stop_at_validation_threshold: float | None = None

    invalid_tool_call_advantage: Any = only(None, "format penalties belong in your own reward function")
    malformed_thinking_advantage: Any = only(None, "format penalties belong in your own reward function")

    @property
    def learns_from_rewards(self) -> bool:
        return self.adv_estimator.name == "grpo"

    @property
    def prompts_per_round(self) -> int:
        return int(self.num_prompts_per_step * self.batch_multiplier)
