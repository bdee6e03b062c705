"""Engines with stored weights and no policy: for scoring a model, and for runs that only generate."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from nemo_rl.algorithms.dumps import DumpWriter, rows_of
from nemo_rl.algorithms.inputs import Inputs, read_inputs
from nemo_rl.algorithms.parts import batches_of, connect, engine_spec, policy_spec
from nemo_rl.algorithms.scores import mean_reward
from nemo_rl.config import Config
from nemo_rl.distributed.placement import Placement, neighbours, reserve
from nemo_rl.distributed.runtime import ray_runtime
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.generation.group import Engines
from nemo_rl.planning.engine_memory import engine_memory
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.group import start_ranks
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.tracking.status import FINISHED, StatusFile
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import claim_folder, new_launch_folder

logger = logging.getLogger(__name__)

_READER = "nemo_rl.policy.stored_weights:StoredWeights"


def serve[Result](
    config: Config,
    plan: Plan,
    inputs: Inputs,
    weights: tuple[PolicySpec, Path | None],
    folder: Path,
    work: Callable[[Engines], Awaitable[Result]],
) -> Result:
    """`weights` are the starting ones, and the folder of a checkpoint's tensors that replace them."""

    async def run(supervisor: Supervisor) -> Result:
        devices = (await reserve(config.cluster, plan.devices))[-plan.engines.ranks :]
        peers = neighbours(devices)
        limits = engine_memory(config, plan.model, Placement([], devices).fullest_gpu).limits
        spec = replace(engine_spec(config, plan, inputs), limits=limits if plan.on_gpus else None)
        engines = await Engines.start(supervisor, spec, plan.engines, devices, peers)
        readers, _ = await start_ranks(supervisor, "weight reader", _READER, weights, devices, peers, {})
        await (await connect(weights[0], readers, engines, store=None)).send(version=0)
        await engines.wake()
        return await work(engines)

    with ray_runtime(config.cluster):
        return asyncio.run(Supervisor(folder / "workers", config.cluster).supervise(run))


def generate_only(config: Config, plan: Plan) -> None:
    log_dir, dump_dir = Path(config.logger.log_dir).expanduser(), str(config.grpo.rollout_dumps.write_dir)
    with ExitStack() as closing:
        inputs, spec = read_inputs(config, plan.model, closing), policy_spec(config, plan)
        closing.enter_context(claim_folder(log_dir, "logger.log_dir"))
        closing.enter_context(claim_folder(dump_dir, "grpo.rollout_dumps.write_dir"))
        status, writer = (
            StatusFile(log_dir, inputs.last_step(config)),
            DumpWriter(config, plan.model.architecture, inputs),
        )
        closing.enter_context(status.recording_failure())

        async def generate(engines: Engines) -> None:
            writer.continue_after(0)
            status.enter("generation")
            batches = batches_of(config, inputs, engines, Timer())
            for step in range(1, config.grpo.max_num_steps + 1):
                if batches.exhausted or not (batch := await batches.next(step)).groups:
                    break
                path = writer.write(dump_dir, step, batch, rows_of(batch))
                reward = mean_reward([own.reward for group in batch.generated for own in group.trajectories])
                logger.info("Step %d: mean reward %.3f, in %s.", step, reward, path)
                status.update(step=step)

        serve(config, plan, inputs, (spec, None), new_launch_folder(log_dir, "generate"), generate)
        status.enter(FINISHED)
