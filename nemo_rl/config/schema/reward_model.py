from typing import Any, Literal

from pydantic import PositiveInt

from nemo_rl.config.schema.layout import LayoutConfig
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.config.schema.section import Section, inert, switched_off

REWARD_MODEL = "reward_model"  # the `function` with which an entry of `rewards` names the environment's reward model


class RewardModelTokenizer(TokenizerConfig):
    name: str | None = None  # type: ignore[assignment]
    """This is a Hub name or a folder. Null means the reward model's own."""


class RewardModelLayout(LayoutConfig):
    """A reward model has a rank beside each of the policy's, in its own layout."""

    enabled: Any = inert("Megatron is the only back end")


class RewardModelKeys(Section):
    """The keys of an environment that describe its reward model."""

    model_name: str | None = None
    """This [reward model](reward-models.md) scores each episode. It is a Hub name, an export or a checkpoint folder."""
    tokenizer: RewardModelTokenizer = RewardModelTokenizer()
    precision: Literal["bfloat16", "float32"] | None = None
    """The reward model computes in this precision. Null means the policy's."""
    max_model_len: PositiveInt | None = None
    """A longer conversation fails. Null means twice `policy.max_total_sequence_length`, within the model's context."""
    batch_size: PositiveInt | None = None
    """One pass on one rank holds this many of the policy's longest sequences. Null follows the policy's setting."""
    megatron_cfg: RewardModelLayout = RewardModelLayout()
    hf_config_overrides: dict[str, Any] | None = None
    """These values are merged into the reward model's `config.json`."""
    random_init: bool = False
    """Give the reward model seeded random weights, to try a recipe out. `model_name` may then be a language model."""

    resources: Any = inert("a reward model shares the policy's devices")
    reward_model_cfg: Any = inert("the model's `config.json` says what its head is")
    dtensor_cfg: Any = switched_off("Megatron is the only back end")
