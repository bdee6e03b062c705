from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from nemo_rl.config.schema.asynchrony import AsyncGrpo
from nemo_rl.config.schema.loop import LoopConfig
from nemo_rl.config.schema.section import Section, follows, only


class RewardScaling(Section):
    is_optional = True

    enabled: bool = False
    """Clamp rewards to `source_min` and `source_max`, then map them linearly to `target_min` and `target_max`."""
    source_min: float = 0.0
    source_max: float = 1.0
    target_min: float = 0.0
    target_max: float = 1.0


class RewardShaping(Section):
    is_optional = True

    enabled: bool = False
    """Penalise long responses, as in DAPO's overlong reward shaping. The penalty is applied after reward scaling."""
    overlong_buffer_length: PositiveInt = 128
    """The penalty starts this many tokens before `max_response_length`."""
    overlong_buffer_penalty: NonNegativeFloat = 1.0
    """The penalty grows linearly, and has this size at `max_response_length`."""
    max_response_length: PositiveInt = follows("policy.max_total_sequence_length")
    stop_properly_penalty_coef: float | None = Field(default=None, ge=0, le=1)
    """When this is set, a truncated response's reward is multiplied by it, and there is no length penalty."""


class AdvantageEstimator(Section):
    name: Literal["grpo", "opd"] = "grpo"
    """With `opd` (on-policy distillation), rewards give no advantage, and the policy learns from teachers alone."""
    custom: str | None = None
    """This import path names [your own estimator](extending.md#your-own-advantage-estimator), which replaces GRPO's."""
    options: dict[str, Any] = Field(default_factory=dict)
    """These keyword arguments are passed to `custom`."""
    normalize_rewards: bool = follows("grpo.normalize_rewards")
    """This is another name for `grpo.normalize_rewards`."""
    use_leave_one_out_baseline: bool = follows("grpo.use_leave_one_out_baseline")
    """This is another name for `grpo.use_leave_one_out_baseline`."""


class RolloutDumps(Section):
    write_dir: str | None = None
    """Write each step's rollouts to a Parquet file in this folder."""
    with_trainer_logprobs: bool = True
    """Add the trainer's log-probs and the mismatch's causes, for `nemo-rl diagnose`. It costs forward passes."""
    generate_only: bool = False
    """Write dumps from the starting weights, and train nothing."""
    read_dir: str | None = None
    """Train on the dumps in this folder, and start no engine."""


class MismatchBreakdown(Section):
    period: NonNegativeInt = 20
    """Measure the mismatch's causes at the start, and then every this many steps. 0: only if the guard stops a step."""
    num_responses: PositiveInt = 32
    """The policy scores this many of the step's responses again, once for each cause that it switches."""


class OnlineConfig(LoopConfig):
    """The keys that GRPO and PPO share."""

    num_prompts_per_step: PositiveInt = 32
    num_generations_per_prompt: PositiveInt = 16
    """Each prompt gets this many responses, which form its group."""
    max_rollout_turns: PositiveInt = 1
    """An episode ends after this many responses, if its environment has not ended it. Agents have `max_calls`."""

    advantage_clip_low: float | None = None
    """Advantages are clipped to at least this value, and to at most `advantage_clip_high`."""
    advantage_clip_high: float | None = None
    reward_scaling: RewardScaling
    reward_shaping: RewardShaping
    rollout_dumps: RolloutDumps
    mismatch_breakdown: MismatchBreakdown
    overlong_filtering: bool = False
    """Leave truncated responses out of the loss. They still count in baselines."""
    seq_logprob_error_threshold: float | None = Field(default=None, gt=1)
    """Leave a response out of the loss if its tokens' mean `exp(abs(sampler - trainer log-prob))` is above this."""
    skip_reference_policy_logprobs_calculation: bool = False
    """This only asserts that there is no KL penalty. Without a penalty, the reference model is always skipped."""

    use_dynamic_sampling: bool = False
    """Train only on groups whose rewards differ, and sample more groups until a step is full, as DAPO does."""
    dynamic_sampling_max_gen_batches: PositiveInt = 10
    """The run stops if this many rounds of dynamic sampling do not fill a step."""
    batch_multiplier: float = Field(default=1, ge=1)
    """Each round of dynamic sampling takes this many times `num_prompts_per_step` prompts."""

    max_val_samples: PositiveInt | None = 256
    """Validation uses at most this many prompts, which its data sets share equally. Null uses all of them."""
    val_batch_size: PositiveInt | None = 256
    """Validation generates responses for this many prompts at once. Null takes all of them at once."""
    val_num_generations_per_prompt: PositiveInt = 1
    """Each validation prompt gets this many responses, which give pass@k for each k up to that number."""
    stop_at_validation_metric: str | None = None
    """End the run once this [validation metric](metrics.md#validation-metrics), such as `accuracy` or
    `dataset/aime/pass@4`, reaches `stop_at_validation_threshold`."""
    stop_at_validation_threshold: float | None = None

    invalid_tool_call_advantage: Any = only(None, "format penalties belong in your own reward function")
    malformed_thinking_advantage: Any = only(None, "format penalties belong in your own reward function")

    @property
    def learns_from_rewards(self) -> bool:
        return True

    @property
    def prompts_per_round(self) -> int:
        return int(self.num_prompts_per_step * self.batch_multiplier)


class GrpoConfig(OnlineConfig):
    normalize_rewards: bool = True
    """Divide each advantage by the standard deviation of the rewards that make its baseline."""
    use_leave_one_out_baseline: bool = True
    """A response's baseline is the mean reward of the others in its group, and not of the whole group."""
    adv_estimator: AdvantageEstimator
    async_grpo: Annotated[AsyncGrpo, BeforeValidator(lambda section: section or {})]

    @property
    def learns_from_rewards(self) -> bool:
        return self.adv_estimator.name == "grpo"
