"""The HTTP application: authentication, limits on a request's body, and error responses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import xxhash
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from nemo_rl.runtime.http import owner_of
from nemo_rl.server import limits
from nemo_rl.server.adapters import SharedState
from nemo_rl.server.errors import ApiError
from nemo_rl.server.futures import Futures, Work
from nemo_rl.server.sessions import Sessions


@dataclass(frozen=True)
class RequestContext:
    owner: str  # the digest of the caller's API key
    size: int  # the body's bytes
    shared: SharedState
    sessions: Sessions
    futures: Futures

    def submit(self, request_id: str, content: bytes | BaseModel, queue: str, accept: Callable[[], Work]) -> str:
        """Queues a request, and returns its id. `content` tells a repeat from another request under the same id."""
        try:
            encoded = content if isinstance(content, bytes) else content.model_dump_json().encode()
        except ValueError:
            raise ApiError("The request has text that is not valid Unicode.", "Remove lone surrogates.") from None
        self.futures.submit(self.owner, request_id, xxhash.xxh3_128_digest(encoded), self.size, queue, accept)
        return request_id


async def _context(request: Request) -> RequestContext:
    return RequestContext(request.scope["owner"], request.scope["size"], *request.app.state.parts)


Context = Annotated[RequestContext, Depends(_context)]


def make_app(owners: frozenset[str], sessions: Sessions, futures: Futures, routers: list[APIRouter]) -> ASGIApp:
    handlers = {ApiError: _refused, RequestValidationError: _malformed, 404: _unknown, 405: _unknown}
    app = FastAPI(openapi_url=None, exception_handlers=handlers)  # type: ignore[arg-type]
    app.state.parts = sessions.shared, sessions, futures
    for router in routers:
        app.include_router(router, prefix="/api/v1")

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        """Checks the headers before any of the body is read."""
        headers = Headers(scope=scope)
        owner, size = owner_of(headers.get("x-api-key", "")), int(headers.get("content-length", 0))
        responder: ASGIApp = app
        if owner not in owners:
            responder = _error(401, "The API key is missing or wrong. Ask the server's operator for one.")
        elif "transfer-encoding" in headers or "content-encoding" in headers:
            responder = _error(411, "A body's size has to be known beforehand. Send it plain, with a Content-Length.")
        elif size > limits.REQUEST_BYTES:
            cause = f"The request has {size:,} bytes, and the limit is {limits.REQUEST_BYTES:,}."
            responder = _error(413, f"{cause} Send less at once.")
        await responder({**scope, "owner": owner, "size": size}, receive, send)

    return guarded


async def _refused(request: Request, error: ApiError) -> JSONResponse:
    return _error(error.status, str(error))


async def _malformed(request: Request, error: RequestValidationError) -> JSONResponse:
    first = error.errors()[0]
    return _error(400, f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}. This server speaks tinker 0.43.")


async def _unknown(request: Request, error: Exception) -> JSONResponse:
    what = f"{request.method} {request.url.path[:200]}"
    return _error(404, f"This server does not implement {what}. docs/lora.md lists what it does.")


def _error(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)
