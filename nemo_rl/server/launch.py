"""Starting the server's workers, and serving until it is stopped or a worker fails."""

import asyncio
import logging
import signal
import socket
from dataclasses import replace
from pathlib import Path

from nemo_rl.config import Config
from nemo_rl.config.paths import locate
from nemo_rl.config.schema.asynchrony import Asynchrony
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.errors import RunError
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.lora.store import StoreCapacity
from nemo_rl.runtime.guard import Guard
from nemo_rl.runtime.http import running, url_of
from nemo_rl.runtime.refit import Refit
from nemo_rl.runtime.specs import engine_spec, policy_spec
from nemo_rl.runtime.start import Runtime, run
from nemo_rl.server.adapters import SharedState
from nemo_rl.server.app import make_app
from nemo_rl.server.checkpoints import AdapterCheckpoints
from nemo_rl.server.futures import Futures
from nemo_rl.server.routes import checkpointing, sampling, service, training
from nemo_rl.server.scheduler import DeviceScheduler
from nemo_rl.server.served_model import TARGET_FLAGS, ServedModel, targets_of
from nemo_rl.server.sessions import Sessions
from nemo_rl.server.tasks import Tasks
from nemo_rl.tracking.phases import phase
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import claim_folder, new_launch_folder

logger = logging.getLogger(__name__)

_CLEANUP_SECONDS = 300


def launch(
    config: Config, plan: Plan, owners: frozenset[str], listener: socket.socket, on_device: int, on_host: int
) -> None:
    root = Path(config.checkpointing.checkpoint_dir).expanduser().resolve()
    served = _served_model(config, plan)
    policy = policy_spec(config, plan, may_go_on=False)  # each client starts its own adapter
    with phase("reading the tokenizer"):
        tokenizer = Tokenizer(config.policy.tokenizer, plan.model.architecture.vocab_size)
    engine = engine_spec(config, plan, tokenizer, requests_have_stop_strings=True)
    engine = replace(engine, replay_kinds=(), asynchrony=Asynchrony())  # clients run their own loops
    with claim_folder(root, "checkpointing.checkpoint_dir"):
        checkpoints = AdapterCheckpoints(root)
        logs = new_launch_folder(Path(config.logger.log_dir).expanduser(), "serve")
        logger.info("Starting %s. Logs are in %s, and checkpoints in %s.", plan.summary(), logs, root)

        async def serve(runtime: Runtime) -> None:
            pool = StoreCapacity(on_device, on_host, checkpoints.scratch)
            placement = await runtime.reserve_devices(policy, [pool.folder], [pool.folder])
            workers = await runtime.start(placement, policy, engine, pool)
            refit = Refit.of(config, workers, Guard.of(config.policy, plan.model.architecture), Timer())
            scheduler = DeviceScheduler(refit, plan.colocated)
            await scheduler.start(served)
            await _serve_http(SharedState(served, scheduler, checkpoints, Tasks()), owners, listener)

        try:
            run(config, plan, logs, serve)
        except RunError as error:
            raise RunError(f"{error}\n  The server has stopped. Saved states can be loaded once it is back.") from None


async def _serve_http(shared: SharedState, owners: frozenset[str], listener: socket.socket) -> None:
    served, tasks = shared.served, shared.tasks
    sessions, futures = Sessions(shared), Futures(tasks)
    app = make_app(owners, sessions, futures, [m.router for m in (service, training, sampling, checkpointing)])
    async with running(app, listener) as serving:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, tasks.end.set)
        tasks.start(_clean_up_periodically(sessions, shared.checkpoints))
        serving.add_done_callback(lambda _: tasks.end.set())
        flags = ", ".join(flag for flag in TARGET_FLAGS if targets_of(served.lora, flag))
        logger.info("Adapters may have a rank of up to %d, and %s.", served.lora.rank, flags)
        logger.info("Serving %s to %d key(s) at %s", served.name, len(owners), url_of(listener))
        try:
            await tasks.end.wait()
        finally:
            await tasks.cancel()
            futures.abandon()
    if tasks.failure:
        raise tasks.failure


async def _clean_up_periodically(sessions: Sessions, checkpoints: AdapterCheckpoints) -> None:
    while True:
        sessions.close_silent()
        try:
            await asyncio.to_thread(checkpoints.delete_expired)
        except OSError as error:
            logger.warning("Expired checkpoints could not be deleted: %s", error)
        await asyncio.sleep(_CLEANUP_SECONDS)


def _served_model(config: Config, plan: Plan) -> ServedModel:
    policy, generation = config.policy, config.policy.generation
    tokenizer = str(found.resolve()) if (found := locate(policy.tokenizer.name)).exists() else policy.tokenizer.name
    context = policy.max_total_sequence_length
    context = min(context, generation.vllm_cfg.max_model_len) if generation.engine.paged_cache else context
    return ServedModel(policy.model_name, tokenizer, plan.model, context)
