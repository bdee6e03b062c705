"""The sections of the algorithms that train on stored responses: SFT, DPO and reward models."""

from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from nemo_rl.config.schema.loop import LoopConfig
from nemo_rl.config.schema.section import follows, inert


class OfflineConfig(LoopConfig):
    val_batches: Annotated[PositiveInt | None, BeforeValidator(lambda count: None if count in (0, -1) else count)] = (
        None
    )
    """Validation uses at most this many batches of `val_global_batch_size` rows. Null or -1 uses every row."""
    val_global_batch_size: PositiveInt = follows("policy.train_global_batch_size")
    """Validation sends the policy this many rows at once."""

    val_micro_batch_size: Any = inert("see `policy.logprob_batch_size`; the loss is the same at any size")

    @property
    def max_val_rows(self) -> int | None:
        return self.val_batches and self.val_batches * self.val_global_batch_size


class SftConfig(OfflineConfig):
    only_unmask_final: bool = False
    """Train only on a conversation's last assistant turn, and not on all of them."""


class DpoConfig(OfflineConfig):
    reference_policy_kl_penalty: PositiveFloat = 0.05
    """This is DPO's beta. A higher value keeps the policy closer to its starting weights."""
    preference_average_log_probs: bool = False
    """Divide a response's log-ratio to the reference model by its number of tokens."""
    sft_average_log_probs: bool = follows(".preference_average_log_probs")
    """Divide a response's SFT loss by its number of tokens."""
    preference_loss_weight: NonNegativeFloat = 1
    sft_loss_weight: NonNegativeFloat = 0
    """Add the negative log-likelihood of the chosen responses to the loss, with this weight."""


class RmConfig(OfflineConfig):
    pass
