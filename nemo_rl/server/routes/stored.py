"""Listing, downloading and deleting checkpoints. FastAPI runs these routes in threads, as they wait for the disk."""

from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request, Response
from fastapi.responses import FileResponse

from nemo_rl.checkpointing.peft import CONFIG, TENSORS
from nemo_rl.server.app import Call, Caller
from nemo_rl.server.checkpoints import EXTERNAL, SAMPLER, STATE, Address, Saved
from nemo_rl.server.offer import SWITCHES, targets_of
from nemo_rl.server.refusals import NotFound, Refusal

router = APIRouter()

_TYPES = {STATE: "training", SAMPLER: "sampler", EXTERNAL: "external"}
_FILES = CONFIG, TENSORS
_OF_A_RUN = "/training_runs/{run}/checkpoints"
Count = Annotated[int, Query(ge=0)]


def loadable(call: Call, path: str) -> Saved:
    saved = call.commons.checkpoints.find(Address.parse(call.owner, path))
    if saved.address.kind == EXTERNAL:
        raise Refusal(f"{path} is an export for PEFT.", "Use what save_state or save_weights_for_sampler wrote.")
    call.commons.offer.check_fits(saved.record.lora)
    return saved


@router.get("/checkpoints")
def list_all(call: Caller, limit: Count = 100, offset: Count = 0) -> dict[str, Any]:
    found = call.commons.checkpoints.of(call.owner)
    cursor = {"offset": offset, "limit": limit, "total_count": len(found)}
    return {"checkpoints": list(map(_described, found[offset : offset + limit])), "cursor": cursor}


@router.get(_OF_A_RUN)
def list_of_run(run: str, call: Caller) -> dict[str, Any]:
    if not (found := [saved for saved in call.commons.checkpoints.of(call.owner) if saved.address.run == run]):
        call.sessions.adapter(call.owner, run)  # a run that this key does not have is refused
    return {"checkpoints": list(map(_described, found))}


@router.post("/weights_info")
def weights_info(tinker_path: Annotated[str, Body(embed=True)], call: Caller) -> dict[str, Any]:
    record = call.commons.checkpoints.find(Address.parse(call.owner, tinker_path)).record
    switches = {switch: bool(targets_of(record.lora, switch)) for switch in SWITCHES}
    return {"base_model": record.base_model, "is_lora": True, "lora_rank": record.lora.rank, **switches}


@router.delete(_OF_A_RUN + "/{kind}/{name}")
def delete(run: str, kind: str, name: str, call: Caller) -> Response:
    call.commons.checkpoints.delete(Address(call.owner, run, kind, name))
    return Response(status_code=204)


@router.get(f"{_OF_A_RUN}/{EXTERNAL}/{{name}}/external_weights_urls")
def download_links(run: str, name: str, http: Request, call: Caller) -> dict[str, Any]:
    """They are not signed: like every route, they want the key."""
    expires = call.commons.checkpoints.find(Address(call.owner, run, EXTERNAL, name)).record.expires
    urls = {file: str(http.url_for("download", run=run, name=name, file=file)) for file in _FILES}
    return {"urls": urls, "expires": _moment(expires) or datetime(9999, 1, 1, tzinfo=UTC)}


@router.get(f"{_OF_A_RUN}/{EXTERNAL}/{{name}}/files/{{file}}")
def download(run: str, name: str, file: str, call: Caller) -> Response:
    saved = call.commons.checkpoints.find(Address(call.owner, run, EXTERNAL, name))
    if file not in _FILES:
        raise NotFound(f"{saved.address.path} has no such file.", f"Ask for {' or '.join(_FILES)}.")
    return FileResponse(saved.folder / file)


def _described(saved: Saved) -> dict[str, Any]:
    address, record = saved.address, saved.record
    return {
        "checkpoint_id": f"{address.kind}/{address.name}",
        "checkpoint_type": _TYPES[address.kind],
        "tinker_path": address.path,
        "time": _moment(record.time),
        "expires_at": _moment(record.expires),
        "size_bytes": saved.size,
        "base_model": record.base_model,
        "user_metadata": record.user_metadata,
    }


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
