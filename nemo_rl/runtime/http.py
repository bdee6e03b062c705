"""HTTP in the driver's event loop, for the training server and for the agents' endpoint."""

import asyncio
import hashlib
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from nemo_rl.errors import UserError

logger = logging.getLogger(__name__)


def listening(host: str, port: int, remedy: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        raise UserError(f"The server cannot listen on {host}, port {port}: {error}.\n  {remedy}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does so only for sockets that it made
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning(
            "Other machines can reach this server, and keys travel in plain HTTP. Put a TLS proxy before it."
        )
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def owner_of(key: str) -> str:
    """An API key's digest. The time that it takes to look one up says nothing about the keys."""
    return hashlib.sha256(key.encode()).hexdigest()[:32]


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise a signal again once it has stopped, and so end the process before its workers."""
        yield


@asynccontextmanager
async def running(app: ASGIApp, listener: socket.socket) -> AsyncIterator[asyncio.Task[None]]:
    """Serves until the block ends. The task ends earlier only if the server fails."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=5,
        timeout_keep_alive=120,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield task
    finally:
        server.should_exit = True
        await task
