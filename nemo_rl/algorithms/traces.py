"""Profiler traces of the steps that a recipe names."""

import logging
from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.policy.group import Policy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Traces:
    policy: Policy
    steps: Container[int]
    folder: Path

    @asynccontextmanager
    async def recording(self, step: int) -> AsyncIterator[None]:
        if step in self.steps:
            await self.policy.start_trace()
        yield
        if step in self.steps:
            await self.policy.finish_trace(folder := self.folder.resolve() / f"trace_step{step}")
            logger.info("Step %d's traces are in %s.", step, folder)
