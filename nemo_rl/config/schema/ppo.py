from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.config.schema.asynchrony import AsyncGrpo
from nemo_rl.config.schema.grpo import OnlineConfig
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.config.schema.policy import DynamicBatching, PolicyConfig, SequencePacking
from nemo_rl.config.schema.section import Section, follows, inert, only, switched_off

Share = Annotated[float, Field(ge=0, le=1)]


class GaeConfig(Section):
    name: Literal["gae"] = "gae"
    """PPO's advantages are [generalised advantage estimates](ppo.md#advantages)."""
    gae_over: Literal["token", "turn"] = "token"
    """One step of the estimate is a token of the policy's, or a whole turn, whose tokens share its advantage."""
    gae_gamma: Share = 1.0
    """Rewards are discounted by this factor for each step."""
    gae_lambda: Share = 0.95
    """With 1, the estimate is the observed return less the value. With 0, it relies on the next step's value."""
    gae_lambda_value: float | None = Field(default=None, ge=0, le=1)
    """When this is set, it replaces `gae_lambda` for the critic's targets."""
    gae_lambda_policy: float | None = Field(default=None, ge=0, le=1)
    """When this is set, it replaces `gae_lambda` for the policy's advantages."""
    length_adaptive_alpha: NonNegativeFloat = 0.0
    """Above 0, the policy's lambda is `1 - 1 / (alpha x steps)` for each response, as in VAPO."""
    normalize_advantages: bool = True
    """Give the advantages of a step's tokens a mean of 0 and a standard deviation of 1."""


class AsyncPpo(AsyncGrpo):
    warmup_generation_lead_steps: Any = only(None, "`max_trajectory_age_steps` holds during the critic's warm-up too")
    drop_incomplete_targets_on_restore: Any = inert("a resumed run generates its unfinished rollouts again")


class PpoConfig(OnlineConfig):
    num_prompts_per_step: PositiveInt = 512
    num_generations_per_prompt: PositiveInt = 1
    """Each prompt gets this many responses. The critic is the baseline, so one is enough."""
    ppo_epochs: PositiveInt = 1
    """The policy and the critic each train on a step's rollouts this many times."""
    policy_training_start_step: NonNegativeInt = 0
    """In this many first steps only the critic trains. The policy's learning-rate schedule starts after them."""
    adv_estimator: GaeConfig
    async_ppo: Annotated[AsyncPpo, BeforeValidator(lambda section: section or {})]


class ValueLossConfig(Section):
    scale: PositiveFloat = 1.0
    """The critic's loss is half the mean squared error of its values, times this."""
    cliprange: PositiveFloat | None = 0.2
    """The critic gains nothing by moving a value further than this in one step. Null turns clipping off."""


class ValueConfig(Section):
    """The critic. A key that is left out has the value that the recipe gives the policy."""

    share_base: bool = follows("policy.megatron_cfg.peft.enabled")
    """The critic is [an adapter and a head on the policy's frozen base](ppo.md#the-critic), and not a second model."""
    model_name: str = follows("policy.model_name")
    """The critic starts from this language model or reward model, which must have the policy's tokenizer."""
    hf_config_overrides: dict[str, Any] | None = Field(default_factory=dict)
    """This and the keys below mean what the policy's do, and have the values that the recipe gives the policy. So do
    the sections `megatron_cfg`, `sequence_packing` and `dynamic_batching`."""
    model_family: str | None = None
    megatron_bridge: bool = False
    random_init: bool = False
    precision: Literal["bfloat16", "float32"] = "bfloat16"
    max_total_sequence_length: PositiveInt = follows("policy.max_total_sequence_length")
    train_global_batch_size: PositiveInt = follows("policy.train_global_batch_size")
    """Samples in one update of the critic."""
    train_micro_batch_size: PositiveInt = 4
    logprob_batch_size: PositiveInt = follows("value.train_micro_batch_size")
    max_grad_norm: NonNegativeFloat | None = 1.0
    sequence_packing: SequencePacking
    dynamic_batching: DynamicBatching
    megatron_cfg: MegatronConfig

    tokenizer: Any = inert("the critic reads the policy's tokens")
    reward_model_cfg: Any = inert("a critic always has a value head")
    make_sequence_length_divisible_by: Any = inert("micro-batches are flat, with no padding")
    dtensor_cfg: Any = switched_off("Megatron is the only training back end")
    optimizer: Any = inert("it configures DTensor; see `value.megatron_cfg.optimizer`")
    scheduler: Any = inert("it configures DTensor; see `value.megatron_cfg.scheduler`")

    def as_policy(self, policy: PolicyConfig) -> PolicyConfig:
        """The critic, described as a policy with a score head, so that the policy's rules and readers serve for it."""
        own = {name: value for name, value in self if name in PolicyConfig.model_fields and name != "tokenizer"}
        parts = {
            "model_checksum": None,
            "tokenizer": policy.tokenizer.model_copy(update={"name": self.model_name}),
            "reward_model_cfg": policy.reward_model_cfg.model_copy(update={"enabled": True}),
            "router_replay": policy.router_replay.model_copy(update={"enabled": False}),
            "indexer_replay": policy.indexer_replay.model_copy(update={"enabled": False}),
            "generation": policy.generation.model_copy(update={"vllm_kwargs": {}}),  # a critic drafts no tokens
        }
        return policy.model_copy(update=own | parts)
