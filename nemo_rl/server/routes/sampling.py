"""A sampling client's requests."""

from functools import partial

from fastapi import APIRouter
from tinker import types

from nemo_rl.server.app import Context
from nemo_rl.server.errors import ApiError
from nemo_rl.server.futures import Json, Work
from nemo_rl.server.routes.checkpointing import loadable
from nemo_rl.server.sampling_requests import read_sampling_request

router = APIRouter()


@router.post("/create_sampling_session")
async def create_sampler(request: types.CreateSamplingSessionRequest, ctx: Context) -> Json:
    session = ctx.sessions.find(ctx.owner, request.session_id)
    name = session.child("sample", request.sampling_session_seq_id)
    ctx.shared.served.check_name(request.base_model)
    is_repeated = name in session.samplers and session.samplers[name].weights.path == request.model_path
    if not is_repeated:
        saved = None if request.model_path is None else loadable(ctx, request.model_path)
        ctx.sessions.add_sampler(session, name, saved)
    return {"type": "create_sampling_session", "sampling_session_id": name}


@router.get("/samplers/{name}")
async def get_sampler(name: str, ctx: Context) -> Json:
    path = ctx.sessions.sampler(ctx.owner, name).weights.path
    return {"sampler_id": name, "base_model": ctx.shared.served.name, "model_path": path}


@router.post("/asample")
async def sample(request: types.SampleRequest, ctx: Context) -> Json:
    if (name := request.sampling_session_id) is None or request.seq_id is None:
        raise ApiError("The request lacks a sampling_session_id or a seq_id.", "Send it through a sampling client.")

    def accept() -> Work:
        return partial(ctx.sessions.sampler(ctx.owner, name).sample, read_sampling_request(request, ctx.shared.served))

    request_id = ctx.submit(f"{name}#{request.seq_id}", request, "sampling", accept)
    return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}#{n}" for n in range(request.num_samples)]}
