"""A run that writes rollout dumps from the starting weights, and starts no policy."""

import logging
from contextlib import ExitStack
from pathlib import Path

from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.planning.plan import Plan
from nemo_rl.rollout.batches import Batches
from nemo_rl.rollout.dumps import DumpWriter, rows_of
from nemo_rl.rollout.inputs import read_inputs
from nemo_rl.rollout.scores import mean_reward
from nemo_rl.runtime.specs import policy_spec
from nemo_rl.runtime.start import Runtime, run
from nemo_rl.tracking.phases import phase
from nemo_rl.tracking.status import FINISHED, StatusFile
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import claim_folder, new_launch_folder

logger = logging.getLogger(__name__)


def generate_only(config: Config, plan: Plan) -> None:
    log_dir, dump_dir = Path(config.logger.log_dir).expanduser(), str(config.online.rollout_dumps.write_dir)
    if config.checkpointing.resume_from:
        remedy = "Name that checkpoint as policy.model_name."
        raise refuse(
            "checkpointing.resume_from", "A run that only generates samples from the starting weights.", remedy
        )
    with ExitStack() as closing:
        with phase("reading the data and the tokenizer"):
            inputs = read_inputs(config, plan.model, closing)
        spec = policy_spec(config, plan)
        closing.enter_context(claim_folder(log_dir, "logger.log_dir"))
        closing.enter_context(claim_folder(dump_dir, "grpo.rollout_dumps.write_dir"))
        status = StatusFile(log_dir, inputs.last_step(config))
        writer = DumpWriter(config, plan.model.architecture, inputs)
        closing.enter_context(status.recording_failure())

        async def generate(runtime: Runtime) -> None:
            standalone = await runtime.start_engines(inputs.engine_spec(config, plan), spec, checkpoint=None)
            await inputs.start(runtime)
            writer.continue_after(0)
            status.enter("generation")
            batches = Batches.of(config, inputs, standalone.engines, Timer())
            for step in range(1, config.online.max_num_steps + 1):
                if batches.exhausted or not (batch := await batches.next(step)).groups:
                    break
                path = writer.write(dump_dir, step, batch, rows_of(batch))
                reward = mean_reward([trajectory.reward for trajectory in batch.trajectories])
                logger.info("Step %d: mean reward %.3f, in %s.", step, reward, path)
                status.update(step=step)

        run(config, plan, new_launch_folder(log_dir, "generate"), generate)
        status.enter(FINISHED)
