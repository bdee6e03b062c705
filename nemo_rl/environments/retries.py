"""Retrying a failed call, with exponential backoff and jitter."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import Any

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.errors import CallFailed

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 16
_GIVEN_UP_WHEN_DOWN = 8  # after so many calls in a row, the rest fail at once, or the run would take hours to stop


class Retries:
    """A busy service is tried for `max_wait_s`. Any other failure is tried `retries` more times."""

    def __init__(self, name: str, config: EnvConfig) -> None:
        self._name, self._config = name, config
        self._given_up, self._has_warned = 0, False

    async def run(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """The result, or the last `CallFailed`."""
        retries, patience, pause = self._config.retries, self._config.max_wait_s, _FIRST_PAUSE
        while isinstance(outcome := await call(), CallFailed):
            seconds = max(pause, outcome.retry_after or 0) + random.uniform(0, pause)  # or all would return together
            if outcome.retry_after is None:
                if (retries := retries - 1) < 0:
                    return outcome
            elif (patience := patience - seconds) < 0 or self._given_up >= _GIVEN_UP_WHEN_DOWN:
                self._given_up += 1
                return outcome
            elif not self._has_warned:
                self._has_warned = True
                logger.warning("env.%s waits and tries again after %s", self._name, outcome)
            await asyncio.sleep(seconds)
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._given_up = 0
        return outcome
