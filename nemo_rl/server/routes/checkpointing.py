"""Listing, downloading and deleting checkpoints. FastAPI runs these routes in threads, as they wait for the disk."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response
from fastapi.responses import FileResponse

from nemo_rl.checkpointing.peft import CONFIG, TENSORS
from nemo_rl.server.app import Context
from nemo_rl.server.checkpoints import EXTERNAL, SAMPLER, STATE, Address, SavedAdapter
from nemo_rl.server.errors import ApiError, NotFound
from nemo_rl.server.futures import Json
from nemo_rl.server.served_model import TARGET_FLAGS, targets_of

router = APIRouter()

_TYPES = {STATE: "training", SAMPLER: "sampler", EXTERNAL: "external"}
_FILES = CONFIG, TENSORS
_RUN_CHECKPOINTS = "/training_runs/{run}/checkpoints"
Count = Annotated[int, Query(ge=0)]


def loadable(ctx: Context, path: str) -> SavedAdapter:
    saved = ctx.shared.checkpoints.find(Address.parse(ctx.owner, path))
    if saved.address.kind == EXTERNAL:
        raise ApiError(f"{path} is an export for PEFT.", "Use what save_state or save_weights_for_sampler wrote.")
    ctx.shared.served.check_fits(saved.record.lora)
    return saved


@router.get("/checkpoints")
def list_all(ctx: Context, limit: Count = 100, offset: Count = 0) -> Json:
    found = ctx.shared.checkpoints.of(ctx.owner)
    cursor = {"offset": offset, "limit": limit, "total_count": len(found)}
    return {"checkpoints": list(map(_described, found[offset : offset + limit])), "cursor": cursor}


@router.get(_RUN_CHECKPOINTS)
def list_of_run(run: str, ctx: Context) -> Json:
    if not (found := [saved for saved in ctx.shared.checkpoints.of(ctx.owner) if saved.address.run == run]):
        ctx.sessions.adapter(ctx.owner, run)  # a run that this key does not have is refused
    return {"checkpoints": list(map(_described, found))}


@router.post("/weights_info")
def weights_info(tinker_path: Annotated[str, Body(embed=True)], ctx: Context) -> Json:
    record = ctx.shared.checkpoints.find(Address.parse(ctx.owner, tinker_path)).record
    flags = {flag: bool(targets_of(record.lora, flag)) for flag in TARGET_FLAGS}
    return {"base_model": record.base_model, "is_lora": True, "lora_rank": record.lora.rank, **flags}


@router.delete(_RUN_CHECKPOINTS + "/{kind}/{name}")
def delete(run: str, kind: str, name: str, ctx: Context) -> Response:
    ctx.shared.checkpoints.delete(Address(ctx.owner, run, kind, name))
    return Response(status_code=204)


@router.get(f"{_RUN_CHECKPOINTS}/{EXTERNAL}/{{name}}/external_weights_urls")
def download_links(run: str, name: str, http: Request, ctx: Context) -> Json:
    """The links are not signed: like every route, they need the API key."""
    expires = ctx.shared.checkpoints.find(Address(ctx.owner, run, EXTERNAL, name)).record.expires
    urls = {file: str(http.url_for("download", run=run, name=name, file=file)) for file in _FILES}
    return {"urls": urls, "expires": _timestamp(expires) or datetime(9999, 1, 1, tzinfo=UTC)}


@router.get(f"{_RUN_CHECKPOINTS}/{EXTERNAL}/{{name}}/files/{{file}}")
def download(run: str, name: str, file: str, ctx: Context) -> Response:
    saved = ctx.shared.checkpoints.find(Address(ctx.owner, run, EXTERNAL, name))
    if file not in _FILES:
        raise NotFound(f"{saved.address.path} has no such file.", f"Ask for {' or '.join(_FILES)}.")
    return FileResponse(saved.folder / file)


def _described(saved: SavedAdapter) -> Json:
    address, record = saved.address, saved.record
    return {
        "checkpoint_id": f"{address.kind}/{address.name}",
        "checkpoint_type": _TYPES[address.kind],
        "tinker_path": address.path,
        "time": _timestamp(record.time),
        "expires_at": _timestamp(record.expires),
        "size_bytes": saved.size,
        "base_model": record.base_model,
        "user_metadata": record.user_metadata,
    }


def _timestamp(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
