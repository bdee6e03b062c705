"""A training client's requests."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel
from tinker import types

from nemo_rl.server.adapters import ClientAdapter, SaveRequest
from nemo_rl.server.app import Context
from nemo_rl.server.checkpoints import EXTERNAL, SAMPLER, STATE, Address
from nemo_rl.server.errors import ApiError, unsupported
from nemo_rl.server.futures import Json, Result, Work
from nemo_rl.server.routes.checkpointing import loadable
from nemo_rl.server.training_requests import check_optimizer, parse_forward_request, read_adam, read_forward_request

router = APIRouter()
Content = bytes | BaseModel  # what tells one request from another


@router.post("/create_model")
async def create_model(request: types.CreateModelRequest, ctx: Context) -> Json:
    session, served = ctx.sessions.find(ctx.owner, request.session_id), ctx.shared.served
    name = session.child("train", request.model_seq_id)

    def accept() -> Work:
        served.check_name(request.base_model)
        check_optimizer(request.optimizer_config)
        adapter = ctx.sessions.add_adapter(session, name, served.adapter(request.lora_config))
        seed = request.lora_config and request.lora_config.seed
        return adapter.queued(0, partial(adapter.create, seed if isinstance(seed, int) else secrets.randbits(63)))

    return _submit(ctx, name, 0, request, accept)


@router.post("/load_weights")
async def load_weights(request: types.LoadWeightsRequest, ctx: Context) -> Json:
    """Loading makes a new adapter, so a load that fails leaves every other adapter as it was."""
    session = ctx.sessions.find(ctx.owner, request.session_id)
    name = session.child("train", request.model_seq_id)

    def accept() -> Work:
        ctx.shared.served.check_name(request.base_model)
        check_optimizer(request.optimizer_config)
        saved = loadable(ctx, request.path)
        if request.optimizer and saved.address.kind != STATE:
            raise ApiError(f"{request.path} has no optimizer state.", "Load it without, or load what save_state wrote.")
        adapter = ctx.sessions.add_adapter(session, name, saved.record.lora)
        return adapter.queued(0, partial(adapter.load, saved, request.optimizer))

    return _submit(ctx, name, 0, request, accept)


@router.post("/get_info")
async def get_info(request: types.GetInfoRequest, ctx: Context) -> Json:
    lora, served = ctx.sessions.adapter(ctx.owner, request.model_id).pooled.lora, ctx.shared.served
    base = {"arch": served.model.hf_config["model_type"], "model_name": served.name, "tokenizer_id": served.tokenizer}
    adapter = {"model_id": request.model_id, "model_name": served.name, "is_lora": True, "lora_rank": lora.rank}
    return {"type": "get_info", "model_data": base, **adapter}


@router.post("/forward_backward")
async def forward_backward(http: Request, ctx: Context) -> Json:
    request = parse_forward_request(await http.body())

    def make_work(adapter: ClientAdapter) -> Work:
        return partial(adapter.forward, read_forward_request(request, ctx.shared.served))

    return _in_order(ctx, request, request.SerializeToString(deterministic=True), make_work)


@router.post("/optim_step")
async def optim_step(request: types.OptimStepRequest, ctx: Context) -> Json:
    adam = read_adam(request.optim_params)
    return _in_order(ctx, request, request, lambda adapter: partial(adapter.step, adam))


@router.post("/save_weights")
async def save_state(request: types.SaveWeightsRequest, ctx: Context) -> Json:
    return _save(ctx, request, STATE, request.user_metadata, request.overwrite)


@router.post("/save_weights_external")
async def save_for_peft(request: types.SaveWeightsExternalRequest, ctx: Context) -> Json:
    if request.age_encryption_recipients:
        raise unsupported("age_encryption_recipients")
    return _save(ctx, request, EXTERNAL)


@router.post("/save_weights_for_sampler")
async def save_for_sampler(request: types.SaveWeightsForSamplerRequest, ctx: Context) -> Json:
    if request.kind != "snapshot":
        raise unsupported(f"sampling clients of the kind {request.kind}")
    if request.path is not None:
        return _save(ctx, request, SAMPLER, request.user_metadata)
    if request.ttl_seconds is not None or request.user_metadata:
        raise ApiError("Weights without a name take no ttl_seconds or user_metadata.", "Name them.")
    session = ctx.sessions.find(ctx.owner, request.model_id)
    # The name comes from the request, since the SDK picks a new sampling_session_seq_id each time that it retries.
    name = f"{request.model_id}:snapshot:{request.seq_id}"

    async def work(adapter: ClientAdapter) -> Result:
        session.check_new_sampler(name)
        session.samplers[name] = await adapter.snapshot(name)
        return {"sampling_session_id": name}

    return _in_order(ctx, request, name.encode(), lambda adapter: partial(work, adapter))


def _save(
    ctx: Context, request: Any, kind: str, labels: dict[str, str] | None = None, overwrites: bool = False
) -> Json:
    def make_work(adapter: ClientAdapter) -> Work:
        address = Address(ctx.owner, request.model_id, kind, request.path or "")
        return partial(adapter.save, SaveRequest(address, request.ttl_seconds, labels, overwrites))

    return _in_order(ctx, request, request, make_work)


def _in_order(ctx: Context, request: Any, content: Content, make_work: Callable[[ClientAdapter], Work]) -> Json:
    adapter, number = ctx.sessions.adapter(ctx.owner, request.model_id), request.seq_id
    if number is None or number < 1:
        raise ApiError(f"seq_id is {number}.", "Number a training client's requests from 1.")
    return _submit(ctx, request.model_id, number, content, lambda: adapter.queued(number, make_work(adapter)))


def _submit(ctx: Context, name: str, number: int, content: Content, accept: Callable[[], Work]) -> Json:
    return {"request_id": ctx.submit(f"{name}#{number}", content, "training", accept), "model_id": name}
