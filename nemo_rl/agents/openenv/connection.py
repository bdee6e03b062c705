"""One episode's session on an OpenEnv server."""

import asyncio
import logging
import random
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import httpx
from openenv.core.client_types import StepResult
from openenv.core.generic_client import GenericEnvClient
from websockets.exceptions import ConnectionClosed

logger = logging.getLogger(__name__)

CERTIFICATES = httpx.create_ssl_context()  # shared, since reading them takes longer than a step does
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2
_SECONDS_TO_CLOSE = 2
_action_schemas: dict[str, dict[str, Any]] = {}  # by URL, of the servers that have answered this process
_SECONDS_TO_WARN = 10
_warned: set[str] = set()  # the URLs that this process has long waited for


class _Client(GenericEnvClient):
    async def _send(self, message: dict[str, Any]) -> None:
        """A server that refuses a session says why and hangs up. The reason can still be read after that."""
        with suppress(ConnectionClosed):
            await super()._send(message)

    async def _disconnect_async(self) -> None:
        """The server hangs up once the session's place is free, and logs a traceback if the client does so first."""
        try:
            if self._ws:
                await self._send({"type": "close"})
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._ws.wait_closed(), _SECONDS_TO_CLOSE)
        finally:
            await super()._disconnect_async()


class OpenEnvSession:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = re.sub("^ws", "http", url).rstrip("/")
        self._timeout_s = timeout_s
        # A server that blocks in a long step answers no ping.
        self._client = _Client(self._url, timeout_s, timeout_s, websocket_ping_timeout_s=None)

    @property
    def action_schema(self) -> dict[str, Any]:
        return _action_schemas[self._url]

    @asynccontextmanager
    async def opened(self, arguments: dict[str, Any], max_wait_s: float) -> AsyncIterator[StepResult[dict[str, Any]]]:
        """Gives the result of `reset`, and closes the session however the block ends."""
        try:
            yield await self._reset_when_there_is_room(arguments, max_wait_s)
        finally:
            await self._client.close()

    async def step(self, action: dict[str, Any]) -> StepResult[dict[str, Any]]:
        with self._explained("step"):
            return await self._client.step(action)

    async def _reset_when_there_is_room(self, arguments: dict[str, Any], patience: float) -> StepResult[dict[str, Any]]:
        """A server that has never answered is not waited for, since its URL is probably wrong."""
        if self._url not in _action_schemas:
            _action_schemas[self._url] = await self._read_schema()
        pause = _FIRST_PAUSE
        waited = 0.0
        while True:
            try:
                with self._explained("reset"):
                    return await self._client.reset(**arguments)
            except ConnectionError as error:
                if waited >= _SECONDS_TO_WARN and self._url not in _warned:
                    _warned.add(self._url)
                    logger.warning("Episodes wait for up to %g s, since %s", patience, error)
                seconds = random.uniform(pause, 2 * pause)  # or all would return together
                if (waited := waited + seconds) > patience:
                    raise
            await self._client.close()
            await asyncio.sleep(seconds)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _read_schema(self) -> dict[str, Any]:
        try:
            async with httpx.AsyncClient(timeout=self._timeout_s, verify=CERTIFICATES) as client:
                answer = await client.get(f"{self._url}/schema")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = f"the OpenEnv server at {self._url} cannot be reached ({str(error) or type(error).__name__})"
            raise ConnectionError(f"{cause}. Start it, or correct options.url") from None
        with suppress(ValueError, KeyError, TypeError):
            return dict(answer.json()["action"])
        cause = f"{self._url} is not an OpenEnv server: /schema has no action (status {answer.status_code})"
        raise ConnectionError(f"{cause}. Correct options.url")

    @contextmanager
    def _explained(self, call: str) -> Iterator[None]:
        server = f"the OpenEnv server at {self._url}"
        try:
            yield
        except TimeoutError:
            raise TimeoutError(f"{server} took over {self._timeout_s:g} s to {call} (options.step_timeout_s)") from None
        except ConnectionClosed:
            raise ConnectionError(f"{server} closed the session in a {call}") from None
        except ConnectionError as error:
            raise ConnectionError(f"{server} cannot be reached ({error.__cause__})") from None
        except RuntimeError as error:
            said = str(error).removeprefix("Server error: ")
            if said.endswith("(code: CAPACITY_REACHED)"):
                remedy = "Set the environment's max_agents to its number of sessions, or raise options.max_wait_s"
                raise ConnectionError(f"{server} stayed full: {said}. {remedy}") from None
            raise RuntimeError(f"{server} failed to {call}: {said}") from None
