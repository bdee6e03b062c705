"""Capabilities, sessions and futures."""

import contextlib

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from tinker import types

from nemo_rl.server.app import Context
from nemo_rl.server.errors import NotFound
from nemo_rl.server.futures import Json

router = APIRouter()

_POLL_SECONDS = 20  # the SDK gives up on an answer after 45


@router.get("/healthz")
async def health() -> Json:
    return {"status": "ok"}


@router.get("/get_server_capabilities")
async def capabilities(ctx: Context) -> Json:
    served = ctx.shared.served
    model = {"model_name": served.name, "max_context_length": served.context, "trainable": True, "sampleable": True}
    return {"supported_models": [model]}


@router.post("/client/config")
async def client_settings() -> Json:
    # A training client's requests must arrive in their order, and each request for samples holds a connection.
    return {"parallel_fwdbwd_chunks": False, "sample_max_concurrent_requests": 1024}


@router.post("/client/dynamic_config")
async def changing_client_settings() -> Json:
    return {}


@router.post("/telemetry")
async def discard_telemetry() -> Json:
    """Accepts telemetry and drops it, since a client that was refused would keep sending it."""
    return {"status": "accepted"}


@router.post("/create_session")
async def create_session(request: types.CreateSessionRequest, ctx: Context) -> Json:
    return {"type": "create_session", "session_id": ctx.sessions.open(ctx.owner).name}


@router.post("/session_heartbeat")
async def heartbeat(request: types.SessionHeartbeatRequest, ctx: Context) -> Response:
    try:
        ctx.sessions.find(ctx.owner, request.session_id)
    except NotFound as error:
        return JSONResponse({"detail": str(error)}, 410)  # this status stops the SDK's heartbeats
    return JSONResponse({"type": "session_heartbeat"})


@router.post("/sessions/{session_id}/finish")
async def finish_session(session_id: str, ctx: Context) -> Response:
    """Finishing a session that is gone already is no error."""
    with contextlib.suppress(NotFound):
        ctx.sessions.close(ctx.sessions.find(ctx.owner, session_id))
    return Response(status_code=204)


@router.post("/retrieve_future")
async def retrieve_future(request: types.FutureRetrieveRequest, ctx: Context) -> Response:
    answer = await ctx.futures.result(ctx.owner, request.request_id, _POLL_SECONDS)
    if answer is None:
        return JSONResponse({"type": "try_again", "request_id": request.request_id, "queue_state": "active"}, 408)
    return Response(answer, media_type="application/x-protobuf") if isinstance(answer, bytes) else JSONResponse(answer)
