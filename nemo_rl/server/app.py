"""The HTTP application: who is let in, and how a refusal is worded."""

from dataclasses import dataclass
from typing import Annotated

import xxhash
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from nemo_rl.server import limits
from nemo_rl.server.adapters import Commons
from nemo_rl.server.futures import Futures, Ticket
from nemo_rl.server.keys import Keys
from nemo_rl.server.refusals import Refusal
from nemo_rl.server.sessions import Sessions


@dataclass(frozen=True)
class Call:
    """What a route has to go on."""

    owner: str
    size: int
    commons: Commons
    sessions: Sessions
    futures: Futures

    def ticket(self, request_id: str, content: bytes | BaseModel) -> Ticket:
        try:
            encoded = content if isinstance(content, bytes) else content.model_dump_json().encode()
        except ValueError:
            raise Refusal("The request has text that is not valid Unicode.", "Remove lone surrogates.") from None
        return Ticket(self.owner, request_id, xxhash.xxh3_128_digest(encoded), self.size)


async def _call(request: Request) -> Call:
    return Call(request.scope["owner"], int(request.headers.get("content-length", 0)), *request.app.state.parts)


Caller = Annotated[Call, Depends(_call)]


def make_app(keys: Keys, commons: Commons, sessions: Sessions, futures: Futures, routers: list[APIRouter]) -> ASGIApp:
    handlers = {Refusal: _refused, RequestValidationError: _malformed, 404: _unknown, 405: _unknown}
    app = FastAPI(openapi_url=None, exception_handlers=handlers)  # type: ignore[arg-type]
    app.state.parts = commons, sessions, futures
    for router in routers:
        app.include_router(router, prefix="/api/v1")

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        """Before any of the body is read."""
        headers = Headers(scope=scope)
        owner = keys.owner(headers.get("x-api-key", ""))
        await (_objection(owner, headers) or app)({**scope, "owner": owner}, receive, send)

    return guarded


def _objection(owner: str | None, headers: Headers) -> JSONResponse | None:
    if owner is None:
        return _error(401, "The API key is missing or wrong. Ask the server's operator for one.")
    if "transfer-encoding" in headers or "content-encoding" in headers:
        return _error(411, "A body's size has to be known beforehand. Send it plain, with a Content-Length.")
    if (size := int(headers.get("content-length", 0))) > limits.REQUEST_BYTES:
        return _error(
            413, f"The request has {size:,} bytes, and the limit is {limits.REQUEST_BYTES:,}. Send less at once."
        )
    return None


async def _refused(request: Request, error: Refusal) -> JSONResponse:
    return _error(error.status, str(error))


async def _malformed(request: Request, error: RequestValidationError) -> JSONResponse:
    first = error.errors()[0]
    return _error(400, f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}. This server speaks tinker 0.43.")


async def _unknown(request: Request, error: Exception) -> JSONResponse:
    what = f"{request.method} {request.url.path[:200]}"
    return _error(404, f"This server does not implement {what}. docs/server.md lists what it does.")


def _error(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)
