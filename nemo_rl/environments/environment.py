"""Scoring a batch of attempts. A verifier's failure is counted, and is never a quiet 0."""

import asyncio
import inspect
import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from pebble import ProcessExpired

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.functions import checked_function
from nemo_rl.environments.runners import CallFailed, ProcessRunner, TaskRunner
from nemo_rl.errors import RunError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Score:
    reward: float | None  # None: the verifier failed
    components: dict[str, float]


class Environment:
    def __init__(self, name: str, config: EnvConfig) -> None:
        self._name, self._config = name, config
        is_async = inspect.iscoroutinefunction(checked_function(name, config))
        self._runner = TaskRunner(config) if is_async else ProcessRunner(config)

    async def score(self, attempts: Sequence[Attempt]) -> list[Score]:
        failures: list[str] = []

        async def score_one(attempt: Attempt) -> Score:
            outcome = await self._try(attempt)
            if not isinstance(outcome, str):
                if noise := self._config.reward_noise:
                    outcome["noise"] = noise * (zlib.crc32(attempt.response.encode()) / 2**31 - 1)
                return Score(sum(outcome.values()), {name: value for name, value in outcome.items() if name})
            failures.append(outcome)
            if len(failures) > self._config.max_failure_rate * len(attempts):
                raise RunError(
                    f"The reward of env.{self._name} failed on {len(failures)} of {len(attempts)} responses, "
                    f"first with: {failures[0]}\n  Mend the function, or raise env.{self._name}.timeout_s, "
                    "retries or max_failure_rate."
                )
            return Score(None, {})

        tasks = [asyncio.ensure_future(score_one(attempt)) for attempt in attempts]
        try:
            scores = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        if failures:
            message = "The reward of env.%s failed on %d of %d responses, which are left out. The first: %s"
            logger.warning(message, self._name, len(failures), len(attempts), failures[0])
        return scores

    async def _try(self, attempt: Attempt) -> dict[str, float] | str:
        """The components, or why there are none."""
        for _ in range(1 + self._config.retries):
            try:
                return await self._runner.call(attempt)
            except TimeoutError:
                cause = f"no answer within {self._config.timeout_s:g} s"
            except ProcessExpired as error:
                cause = f"its process ended with status {error.exitcode}"
            except CallFailed as error:
                cause = str(error)
        return cause

    def close(self) -> None:
        self._runner.close()
