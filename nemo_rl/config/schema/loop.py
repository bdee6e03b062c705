from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from nemo_rl.config.schema.section import Section

NO_LIMIT = 1_000_000
Limit = Annotated[PositiveInt, BeforeValidator(lambda count: NO_LIMIT if count == -1 else count)]


class LoopConfig(Section):
    """The keys that every algorithm's section has."""

    max_num_steps: Limit = NO_LIMIT
    """The run ends after this many steps. -1 means no limit."""
    max_num_epochs: Limit = 1
    """The run ends after this many passes over the data, if that comes first. -1 means no limit."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """This seeds the order of the data, the sampling of responses and any random weights."""
    nonfinite_gradient_window: PositiveInt = 10
    """An update whose gradient is not finite is skipped. A second one within this many steps stops the run."""
    val_period: Annotated[NonNegativeInt, BeforeValidator(lambda steps: 0 if steps == -1 else steps)] = 10
    """Validate every this many steps. 0 or -1 turns periodic validation off."""
    val_start_at: int = -1
    """Periodic validation does not run before this step."""
    val_at_start: bool = False
    val_at_end: bool = False

    def validates(self, step: int, is_last: bool) -> bool:
        if not step:
            return self.val_at_start
        is_periodic = self.val_period > 0 and step % self.val_period == 0 and step >= self.val_start_at
        return is_periodic or (is_last and self.val_at_end)
