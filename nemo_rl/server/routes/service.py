"""Capabilities, sessions and futures."""

import contextlib
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from tinker import types

from nemo_rl.server.app import Caller
from nemo_rl.server.refusals import NotFound

router = APIRouter()

_POLL_SECONDS = 20  # the SDK gives up on an answer after 45
_CLIENT_SETTINGS = {
    "parallel_fwdbwd_chunks": False,  # so that a training client's requests arrive in their order
    "sample_max_concurrent_requests": 1024,  # each holds a connection
}


@router.get("/healthz")
async def health() -> dict[str, Any]:
    return {"status": "ok"}


@router.get("/get_server_capabilities")
async def capabilities(call: Caller) -> dict[str, Any]:
    offer = call.commons.offer
    model = {"model_name": offer.name, "max_context_length": offer.context, "trainable": True, "sampleable": True}
    return {"supported_models": [model]}


@router.post("/client/config")
async def client_settings() -> dict[str, Any]:
    return _CLIENT_SETTINGS


@router.post("/client/dynamic_config")
async def changing_client_settings() -> dict[str, Any]:
    return {}


@router.post("/telemetry")
async def discard_telemetry() -> dict[str, Any]:
    """A client that was refused would keep sending it."""
    return {"status": "accepted"}


@router.post("/create_session")
async def create_session(request: types.CreateSessionRequest, call: Caller) -> dict[str, Any]:
    return {"type": "create_session", "session_id": call.sessions.open(call.owner).name}


@router.post("/session_heartbeat")
async def heartbeat(request: types.SessionHeartbeatRequest, call: Caller) -> Response:
    try:
        call.sessions.find(call.owner, request.session_id)
    except NotFound as error:
        return JSONResponse({"detail": str(error)}, 410)  # on which the SDK stops beating
    return JSONResponse({"type": "session_heartbeat"})


@router.post("/sessions/{session_id}/finish")
async def finish_session(session_id: str, call: Caller) -> Response:
    """One that is gone already is as the client wants it."""
    with contextlib.suppress(NotFound):
        call.sessions.close(call.sessions.find(call.owner, session_id))
    return Response(status_code=204)


@router.post("/retrieve_future")
async def retrieve_future(request: types.FutureRetrieveRequest, call: Caller) -> Response:
    answer = await call.futures.result(call.owner, request.request_id, _POLL_SECONDS)
    if answer is None:
        return JSONResponse({"type": "try_again", "request_id": request.request_id, "queue_state": "active"}, 408)
    return Response(answer, media_type="application/x-protobuf") if isinstance(answer, bytes) else JSONResponse(answer)
