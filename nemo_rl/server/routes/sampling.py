"""A sampling client's requests."""

from functools import partial
from typing import Any

from fastapi import APIRouter
from tinker import types

from nemo_rl.server.app import Caller
from nemo_rl.server.draws import read_draw
from nemo_rl.server.futures import Work
from nemo_rl.server.refusals import Refusal
from nemo_rl.server.routes.stored import loadable

router = APIRouter()


@router.post("/create_sampling_session")
async def create_sampler(request: types.CreateSamplingSessionRequest, call: Caller) -> dict[str, Any]:
    session = call.sessions.find(call.owner, request.session_id)
    name = session.child("sample", request.sampling_session_seq_id)
    call.commons.offer.check_name(request.base_model)
    is_repeated = name in session.samplers and session.samplers[name].path == request.model_path
    if not is_repeated:
        saved = None if request.model_path is None else loadable(call, request.model_path)
        call.sessions.add_sampler(session, name, saved)
    return {"type": "create_sampling_session", "sampling_session_id": name}


@router.get("/samplers/{name}")
async def get_sampler(name: str, call: Caller) -> dict[str, Any]:
    path = call.sessions.sampler(call.owner, name).path
    return {"sampler_id": name, "base_model": call.commons.offer.name, "model_path": path}


@router.post("/asample")
async def sample(request: types.SampleRequest, call: Caller) -> dict[str, Any]:
    if (name := request.sampling_session_id) is None or request.seq_id is None:
        raise Refusal("The request lacks a sampling_session_id or a seq_id.", "Send it through a sampling client.")

    def accept() -> Work:
        return partial(call.sessions.sampler(call.owner, name).sample, read_draw(request, call.commons.offer))

    call.futures.submit(ticket := call.ticket(f"{name}#{request.seq_id}", request), "sampling", accept)
    sequences = [f"{ticket.request_id}#{index}" for index in range(request.num_samples)]
    return {"request_id": ticket.request_id, "sample_sequence_ids": sequences}
