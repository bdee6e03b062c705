"""A training client's requests."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel
from tinker import types

from nemo_rl.server.adapters import ClientAdapter, Saving
from nemo_rl.server.app import Call, Caller
from nemo_rl.server.checkpoints import EXTERNAL, SAMPLER, STATE, Address
from nemo_rl.server.futures import Answer, Work
from nemo_rl.server.passes import check_optimizer, parse_pass, read_adam, read_pass
from nemo_rl.server.refusals import Refusal, lacking
from nemo_rl.server.routes.stored import loadable

router = APIRouter()


@router.post("/create_model")
async def create_model(request: types.CreateModelRequest, call: Caller) -> dict[str, Any]:
    session, offer = call.sessions.find(call.owner, request.session_id), call.commons.offer
    name = session.child("train", request.model_seq_id)

    def accept() -> Work:
        offer.check_name(request.base_model)
        check_optimizer(request.optimizer_config)
        adapter = call.sessions.add_adapter(session, name, offer.adapter(request.lora_config))
        seed = request.lora_config and request.lora_config.seed
        return adapter.queued(0, partial(adapter.create, seed if isinstance(seed, int) else secrets.randbits(63)))

    return _submit(call, name, 0, request, accept)


@router.post("/load_weights")
async def load_weights(request: types.LoadWeightsRequest, call: Caller) -> dict[str, Any]:
    """It makes a new adapter, so one that fails leaves every other as it was."""
    session = call.sessions.find(call.owner, request.session_id)
    name = session.child("train", request.model_seq_id)

    def accept() -> Work:
        call.commons.offer.check_name(request.base_model)
        check_optimizer(request.optimizer_config)
        saved = loadable(call, request.path)
        if request.optimizer and saved.address.kind != STATE:
            raise Refusal(f"{request.path} has no optimizer state.", "Load it without, or load what save_state wrote.")
        adapter = call.sessions.add_adapter(session, name, saved.record.lora)
        return adapter.queued(0, partial(adapter.load, saved, request.optimizer))

    return _submit(call, name, 0, request, accept)


@router.post("/get_info")
async def get_info(request: types.GetInfoRequest, call: Caller) -> dict[str, Any]:
    lora, offer = call.sessions.adapter(call.owner, request.model_id).pooled.lora, call.commons.offer
    base = {"arch": offer.model.hf_config["model_type"], "model_name": offer.name, "tokenizer_id": offer.tokenizer}
    own = {"model_id": request.model_id, "model_name": offer.name, "is_lora": True, "lora_rank": lora.rank}
    return {"type": "get_info", "model_data": base, **own}


@router.post("/forward_backward")
async def forward_backward(http: Request, call: Caller) -> dict[str, Any]:
    request = parse_pass(await http.body())

    def plan(adapter: ClientAdapter) -> Work:
        return partial(adapter.run_pass, read_pass(request, call.commons.offer))

    return _in_order(call, request, request.SerializeToString(deterministic=True), plan)


@router.post("/optim_step")
async def optim_step(request: types.OptimStepRequest, call: Caller) -> dict[str, Any]:
    adam = read_adam(request.optim_params)
    return _in_order(call, request, request, lambda adapter: partial(adapter.step, adam))


@router.post("/save_weights")
async def save_state(request: types.SaveWeightsRequest, call: Caller) -> dict[str, Any]:
    return _save(call, request, STATE, request.user_metadata, request.overwrite)


@router.post("/save_weights_external")
async def save_for_peft(request: types.SaveWeightsExternalRequest, call: Caller) -> dict[str, Any]:
    if request.age_encryption_recipients:
        raise lacking("age_encryption_recipients")
    return _save(call, request, EXTERNAL)


@router.post("/save_weights_for_sampler")
async def save_for_sampler(request: types.SaveWeightsForSamplerRequest, call: Caller) -> dict[str, Any]:
    if request.kind != "snapshot":
        raise lacking(f"sampling clients of the kind {request.kind}")
    if request.path is not None:
        return _save(call, request, SAMPLER, request.user_metadata)
    if request.ttl_seconds is not None or request.user_metadata:
        raise Refusal("Weights without a name take no ttl_seconds or user_metadata.", "Name them.")
    session = call.sessions.find(call.owner, request.model_id)
    # Named after the request. The SDK draws a new sampling_session_seq_id each time that it sends the same one.
    name = f"{request.model_id}:snapshot:{request.seq_id}"

    async def work(adapter: ClientAdapter) -> Answer:
        session.check_new_sampler(name)
        session.samplers[name] = await adapter.snapshot(name)
        return {"sampling_session_id": name}

    return _in_order(call, request, name.encode(), lambda adapter: partial(work, adapter))


def _save(
    call: Call, request: Any, kind: str, labels: dict[str, str] | None = None, overwrites: bool = False
) -> dict[str, Any]:
    def plan(adapter: ClientAdapter) -> Work:
        address = Address(call.owner, request.model_id, kind, request.path or "")
        return partial(adapter.save, Saving(address, request.ttl_seconds, labels, overwrites))

    return _in_order(call, request, request, plan)


def _in_order(
    call: Call, request: Any, content: bytes | BaseModel, plan: Callable[[ClientAdapter], Work]
) -> dict[str, Any]:
    adapter, number = call.sessions.adapter(call.owner, request.model_id), request.seq_id
    if number is None or number < 1:
        raise Refusal(f"seq_id is {number}.", "Number a training client's requests from 1.")
    return _submit(call, request.model_id, number, content, lambda: adapter.queued(number, plan(adapter)))


def _submit(
    call: Call, name: str, number: int, content: bytes | BaseModel, accept: Callable[[], Work]
) -> dict[str, Any]:
    call.futures.submit(ticket := call.ticket(f"{name}#{number}", content), "training", accept)
    return {"request_id": ticket.request_id, "model_id": name}
