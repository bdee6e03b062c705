"""Applying optimizer updates. One whose gradient is not finite is skipped, and a second soon after stops the run."""

import logging
import math
from collections.abc import Awaitable, Callable

from nemo_rl.config import Config
from nemo_rl.errors import RunError
from nemo_rl.policy.spec import Update
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)


class BaseUpdater:
    def __init__(self, config: Config, workers: WorkerGroups, timer: Timer) -> None:
        self.config, self.workers, self.timer = config, workers, timer
        # How far the step in progress has come. A policy between two of a step's updates belongs to no step.
        self.has_begun, self.updates_left = False, 0
        self._last_skipped = -math.inf
        self._divergence: RunError | None = None

    async def apply(
        self,
        step: int,
        loss: float,
        keep_batch: Callable[[], str],
        update_weights: Callable[[int], Awaitable[Update]] | None = None,
    ) -> Update | None:
        """Updates the policy, unless `update_weights` updates something else.

        None if the update is skipped. `keep_batch` then gives a sentence that says where its data is.
        """
        had_begun, self.has_begun = self.has_begun, True
        update = await (update_weights or self.workers.policy.step)(step)
        self.updates_left -= 1
        if math.isfinite(update.grad_norm):
            return update
        self.has_begun = had_begun
        self._note_skipped(step, loss, keep_batch())
        if not had_begun:  # otherwise the step has to end first, so that it can be saved
            self.stop_if_diverged()
        return None

    def stop_if_diverged(self) -> None:
        if self._divergence:
            raise self._divergence

    def _note_skipped(self, step: int, loss: float, where: str) -> None:
        what = f"The gradient at step {step} is not finite (the loss is {loss:g})"
        if step - self._last_skipped <= self.config.loop.nonfinite_gradient_window:
            custom = ", check loss_fn.custom," * bool(self.config.loss_fn.custom)
            self._divergence = RunError(
                f"{what}, and neither was the one at step {self._last_skipped}. No weight has changed by either.\n"
                f"  {where} Look for extreme values there{custom} or lower the learning rate."
            )
        logger.warning("%s, so that update is skipped. %s", what, where)
        self._last_skipped = step
