"""An environment's agent: its endpoint, its workers, and one run of it."""

import asyncio
import math
import os
import resource
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from nemo_rl.agents.endpoint.server import Endpoint, serving
from nemo_rl.agents.limits import LimitedSession, TooManyCalls
from nemo_rl.agents.messages import Outcome, Setup
from nemo_rl.agents.pool import AgentWorker, AgentWorkers, WorkerEnded
from nemo_rl.agents.task import Task
from nemo_rl.agents.tokens.session import TokenSession
from nemo_rl.agents.tokens.settings import SessionSettings
from nemo_rl.agents.tokens.template import Template
from nemo_rl.agents.variables import NO_KEY, agent_variables
from nemo_rl.config import Config
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.responses import ResponseParser
from nemo_rl.records.sampling import Completion, Request, Sampling

_MOST_FUNCTIONS = 1024
_COMMANDS_A_CORE = 4
_ROOMS_AFTER_A_CRASH = (8, 1)  # episodes in a worker


@dataclass(frozen=True)
class AgentRun:
    session: TokenSession
    outcome: Outcome
    calls: int  # with those that were refused or abandoned
    counter: str | None = None  # the metric that counts its failure, if it failed


class Agent:
    def __init__(self, name: str, config: Config, tokenizer: Tokenizer, stop_tokens: tuple[int, ...]) -> None:
        generation = config.policy.generation
        self._name = name
        self._config = config.env[name]
        self._cluster = config.cluster
        self._model = Path(config.policy.model_name).name  # some frameworks read a provider before a slash
        self._template = Template(tokenizer, stop_tokens)
        self._parser = ResponseParser(tokenizer)
        self._settings = SessionSettings.of(config, name, Sampling.of(generation), generation.max_new_tokens)
        self._running: set[asyncio.Task[Any]] = set()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Episodes run inside this block. At its end they are cancelled, and no process of theirs is left."""
        config = self._config
        most = _COMMANDS_A_CORE * len(os.sched_getaffinity(0)) if config.command else _MOST_FUNCTIONS
        self._slots = asyncio.Semaphore(config.max_agents or most)
        self._slots_by_room: dict[float, asyncio.Semaphore] = {
            room: asyncio.Semaphore(room * config.num_workers) for room in _ROOMS_AFTER_A_CRASH
        }
        self._pool = AgentWorkers(self._start_worker, config.num_workers)
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))  # an episode has several sockets
        remedy = f"Choose a free env.{self._name}.endpoint_port, and an endpoint_host that is this machine's."
        address = config.endpoint_host, config.endpoint_port
        async with serving(self._model, *address, int(config.max_request_mb * 2**20), remedy) as self._server:
            try:
                yield
            finally:
                for task in self._running:
                    task.cancel()
                await asyncio.gather(*self._running, return_exceptions=True)
                await self._pool.close()

    async def run(self, task: Task, sampling: Sampling, engine: Callable[[Request], Awaitable[Completion]]) -> AgentRun:
        settings = replace(self._settings, sampling=sampling)
        new_session = partial(TokenSession, self._template, self._parser, settings, task.seed, engine)
        running = asyncio.create_task(self._run(task, new_session))
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        return await running

    async def _run(self, task: Task, new_session: Callable[[], TokenSession]) -> AgentRun:
        """When a worker ends, its episodes start again among fewer others, until the one that ends it is alone."""
        key = f"env.{self._name}.{'function' if self._config.function else 'command'}"
        async with self._slots:
            for room in (math.inf, *_ROOMS_AFTER_A_CRASH):
                async with self._slots_by_room.get(room, nullcontext()):
                    with self._pool.worker(room) as worker, suppress(WorkerEnded):
                        await worker.ready(key)
                        return await self._run_on(worker, task, new_session())
        return AgentRun(new_session(), CallFailed("its process ended"), 0, "agent_crashes")

    async def _run_on(self, worker: AgentWorker, task: Task, session: TokenSession) -> AgentRun:
        config, key = self._config, f"env.{self._name}"
        limited = LimitedSession(session, config.max_calls, config.timeout_s)
        try:
            async with self._server.episode(limited) as endpoint:
                outcome = await _within_time(worker, task, endpoint, limited)
        except TooManyCalls:
            cause = f"it was stopped for making more than {config.max_calls} calls ({key}.max_calls)"
            return AgentRun(session, CallFailed(cause), limited.calls, "agent_too_many_calls")
        except _TimeIsUp:
            kind = f"it was stopped after {config.timeout_s:g} s of its own time ({key}.timeout_s)"
            failure = CallFailed(f"{kind} and {limited.calls} call(s)", kind)
            return AgentRun(session, failure, limited.calls, "agent_timeouts")
        return AgentRun(session, outcome, limited.calls, "agent_crashes" if isinstance(outcome, CallFailed) else None)

    def _start_worker(self, room: float) -> AgentWorker:
        variables = agent_variables(self._server.base_url, NO_KEY, self._model)
        setup = Setup(self._config, is_debugged=self._cluster.in_process)
        return AgentWorker(setup, variables, room, self._cluster.heartbeat_timeout_s)


class _TimeIsUp(Exception):
    """Unlike a TimeoutError, it cannot be an engine's."""


async def _within_time(worker: AgentWorker, task: Task, endpoint: Endpoint, session: LimitedSession) -> Outcome:
    def expire() -> None:
        if not worker.is_at_breakpoint:
            limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            session.start_clock(expire)
            return await worker.run(task, endpoint)
    except TimeoutError:
        raise _TimeIsUp from None
    finally:
        session.stop_clock()
