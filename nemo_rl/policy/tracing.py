"""Profiler traces of the policy's ranks, at the steps that `logger.trace_steps` names."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.distributed.workers import call_all
from nemo_rl.policy.group import Policy
from nemo_rl.policy.worker import PolicyWorker

logger = logging.getLogger(__name__)


@asynccontextmanager
async def tracing(policy: Policy, config: LoggerConfig, log_folder: Path, step: int) -> AsyncIterator[None]:
    if step not in config.trace_steps:
        yield
        return
    stage_size = len(policy.workers) // len(policy.spec.layout.stages)
    ranks = policy.workers if config.trace_all_ranks else policy.workers[::stage_size]
    await call_all(ranks, PolicyWorker.start_trace)
    yield
    await call_all(ranks, PolicyWorker.finish_trace, folder := log_folder.resolve() / f"trace_step{step}")
    logger.info("Step %d's traces are in %s.", step, folder)
