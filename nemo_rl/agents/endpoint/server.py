"""One HTTP server for all of a run's episodes. A request's key says which episode it belongs to."""

import asyncio
import ipaddress
import logging
import re
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nemo_rl.agents.chat import ContextFull, RefusedRequest, Session
from nemo_rl.agents.endpoint import chat_completions, messages, replies, responses
from nemo_rl.agents.endpoint.bodies import Bodies
from nemo_rl.agents.endpoint.call import Call, Reply
from nemo_rl.agents.endpoint.fields import Json
from nemo_rl.agents.endpoint.histories import Histories
from nemo_rl.agents.endpoint.stored import StoredResponses
from nemo_rl.runtime.http import listening, owner_of, running, url_of
from nemo_rl.tracking.terminal import printable

logger = logging.getLogger(__name__)

_ROUTES: dict[str, Callable[[Call], Awaitable[Reply]]] = {
    "/chat/completions": chat_completions.create,
    "/responses": responses.create,
    "/messages": messages.create,
    "/messages/count_tokens": messages.count_tokens,
}
_VERSION = re.compile(r"^(/+v1(?=/))*/*")  # Anthropic's SDK adds its own /v1 to the base URL, and OpenAI's does not
_OUR_KEY = re.compile("sk-[0-9a-f]{48}")
_WRONG_KEY = "The API key is missing or wrong, or its episode has ended."
_MAX_WARNINGS = 16


@dataclass(frozen=True)
class Endpoint:
    """What an agent gives its SDK."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


@dataclass
class _Episode:
    session: Session
    group: asyncio.TaskGroup
    calls: set[asyncio.Task[Response]] = field(default_factory=set)
    bodies: Bodies = field(default_factory=Bodies)
    histories: Histories = field(default_factory=Histories)
    stored: StoredResponses = field(default_factory=StoredResponses)
    is_open: bool = True


class EndpointServer:
    def __init__(self, base_url: str, model: str, max_request_bytes: int) -> None:
        self.base_url = base_url
        self._model = model
        self._max_request_bytes = max_request_bytes
        self._episodes: dict[str, _Episode] = {}  # by the digest of the key
        self._warned: set[str] = set()

    @asynccontextmanager
    async def episode(self, session: Session) -> AsyncIterator[Endpoint]:
        """The key works until the block ends, which cancels its calls. If a call fails, the block raises its error."""
        key = f"sk-{secrets.token_hex(24)}"
        try:
            async with asyncio.TaskGroup() as group:
                episode = self._episodes[owner_of(key)] = _Episode(session, group)
                try:
                    yield Endpoint(self.base_url, key, self._model)
                finally:
                    del self._episodes[owner_of(key)]
                    episode.is_open = False
                    for call in episode.calls:
                        _cancel(call)
        except BaseExceptionGroup as errors:
            first = errors.exceptions[0]
            raise first from first.__cause__

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            response = await self._respond(Request(scope, receive))
            await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        headers = request.headers
        route = _VERSION.sub("/", request.scope["path"], count=1).rstrip("/")
        anthropic = route.startswith("/messages") or (route not in _ROUTES and "anthropic-version" in headers)
        keys = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
        if not (episode := self._episodes.get(owner_of(keys[0])) or self._episodes.get(owner_of(keys[1]))):
            if not any(map(_OUR_KEY.fullmatch, keys)):  # a stopped agent may well call once more
                self._warn("key", "Its key is no episode's. Give every client the endpoint.api_key of its episode.")
            return replies.error(anthropic, 401, _WRONG_KEY)
        if request.method == "GET" and (route == "/models" or route.startswith("/models/")):
            return replies.success(_models(self._model, as_list=route == "/models"))
        if request.method != "POST" or route not in _ROUTES:
            what = f"{request.method} {route[:80]!r}"
            return self._rejected(
                anthropic, 404, f"This endpoint has no {what}, only {', '.join(_ROUTES)} and /models."
            )
        if headers.get("content-encoding", "identity") != "identity":
            return self._rejected(anthropic, 415, "This endpoint does not read compressed requests.")
        if (body := await self._body(request)) is None:
            return self._rejected(anthropic, 413, f"The request is larger than {self._max_request_bytes:,} bytes.")
        if episode.is_open:
            is_retry = headers.get("x-stainless-retry-count", "0") != "0"
            call = episode.group.create_task(self._answer(episode, route, body, is_retry))
            if await _unless_hung_up(request, call, episode):
                return call.result()
        return replies.error(anthropic, 401, _WRONG_KEY)

    async def _body(self, request: Request) -> bytes | None:
        """None if it is too large."""
        if int(request.headers.get("content-length", 0)) > self._max_request_bytes:
            return None
        chunks, size = [], 0
        async for chunk in request.stream():
            if (size := size + len(chunk)) > self._max_request_bytes:
                return None
            chunks.append(chunk)
        return b"".join(chunks)

    async def _answer(self, episode: _Episode, route: str, body: bytes, is_retry: bool) -> Response:
        try:
            fields = episode.bodies.parse(body)
            call = Call(fields, is_retry, self._model, episode.session, episode.histories, episode.stored)
            return replies.success(await _ROUTES[route](call))
        except ContextFull as full:
            return replies.context_full(route, full)
        except RefusedRequest as refused:
            self._warn(re.sub(r"\[\d+]", "", refused.parameter), f"{refused.parameter}: {refused}")
            return replies.refusal(route.startswith("/messages"), refused)
        except Exception:
            episode.is_open = False  # the group takes no more tasks, and its block has yet to learn of that
            raise

    def _rejected(self, anthropic: bool, status: int, message: str) -> Response:
        self._warn(message, message)
        return replies.error(anthropic, status, message)

    def _warn(self, kind: str, message: str) -> None:
        """Once for each kind. An agent may hide the errors that it gets."""
        if kind not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(kind)
            logger.warning("The endpoint refused an agent's request. %s", printable(message))


async def _unless_hung_up(request: Request, call: asyncio.Task[Response], episode: _Episode) -> bool:
    """Waits for the call, and cancels it if the client leaves. Returns whether it has a result."""
    episode.calls.add(call)
    hang_up = asyncio.ensure_future(request.receive())  # after the body, only a disconnection can come
    hang_up.add_done_callback(lambda _: _cancel(call))
    try:
        await asyncio.wait([call])
    finally:
        hang_up.cancel()
        episode.calls.remove(call)
    return not call.cancelled() and call.exception() is None


def _cancel(call: asyncio.Task[Response]) -> None:
    if not call.cancelling():  # a second time would interrupt the session's cleaning up
        call.cancel()


def _models(name: str, as_list: bool) -> Json:
    """With the fields of both APIs."""
    model = {"id": name, "object": "model", "created": 0, "owned_by": "nemo-rl"}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    page = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
    return page if as_list else model


@asynccontextmanager
async def serving(
    model: str,
    host: str = "127.0.0.1",
    port: int = 0,
    max_request_bytes: int = 16 << 20,
    remedy: str = "Choose a free port, and a host that is this machine's.",
) -> AsyncIterator[EndpointServer]:
    with listening(host, port, remedy) as listener:
        address, port = listener.getsockname()[:2]
        is_any = ipaddress.ip_address(address).is_unspecified  # another machine cannot call 0.0.0.0
        url = f"http://{socket.gethostname()}:{port}" if is_any else url_of(listener)
        server = EndpointServer(f"{url}/v1", model, max_request_bytes)
        async with running(server, listener):
            yield server
