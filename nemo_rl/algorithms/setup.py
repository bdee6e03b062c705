"""Building the loop's collaborators from a recipe, and taking them down again."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from nemo_rl.algorithms.checkpoints import Checkpoints
from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.algorithms.distillation import Distiller, find_teachers
from nemo_rl.algorithms.dumps import DumpedBatches, Dumps, DumpWriter
from nemo_rl.algorithms.grpo import Grpo
from nemo_rl.algorithms.guard import Guard
from nemo_rl.algorithms.inputs import Inputs, read_inputs
from nemo_rl.algorithms.parts import batches_of, connect, engine_spec, policy_spec, validator_of
from nemo_rl.algorithms.recovery import Recovery, Restarts
from nemo_rl.algorithms.refit import NoRefit, Refit, probe_sequence
from nemo_rl.algorithms.report import Report
from nemo_rl.algorithms.resuming import Candidates, fingerprint, limit_reached, set_other_logs_aside
from nemo_rl.algorithms.rollouts import sampling_of
from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.algorithms.traces import Traces
from nemo_rl.algorithms.update import SkippedUpdates, Updater
from nemo_rl.checkpointing.experiment import check_finished
from nemo_rl.config import Config
from nemo_rl.distributed.monitor import NodeMonitor
from nemo_rl.distributed.network import joins_a_cluster
from nemo_rl.distributed.placement import Placement, neighbours, place
from nemo_rl.distributed.preflight import MAX_SECONDS, Preflight
from nemo_rl.distributed.runtime import ray_runtime
from nemo_rl.distributed.supervisor import Supervisor
from nemo_rl.environments.functions import scorer_path
from nemo_rl.errors import RunError, WorkerLost
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.group import Engines
from nemo_rl.planning.offload import plan_memory
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.group import Policy
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.tracking.status import FINISHED, PAUSED, StatusFile
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker, claim_folder

logger = logging.getLogger(__name__)


def train(config: Config, plan: Plan) -> None:
    """When a policy rank is lost, the run resumes, just as it would if the command were given again."""
    restarts = Restarts()
    while not _launch(config, plan, restarts):
        pass


def _launch(config: Config, plan: Plan, restarts: Restarts) -> bool:
    """Whether it came to its end."""
    with ExitStack() as closing:
        inputs = read_inputs(config, plan.model, closing)
        held_out = fingerprint([prompt.example for prompt in inputs.validation]) if inputs.validation else None
        candidates = Candidates.find(config, plan.model, fingerprint(inputs.examples), held_out)
        start, dumps = candidates.start, config.grpo.rollout_dumps
        inputs.prompts.position = start.consumed_samples
        last_step = min(config.grpo.max_num_steps, start.total_steps + inputs.last_step(config))
        dumped = DumpedBatches(config, plan.model.architecture, start.total_steps + 1) if dumps.read_dir else None
        if limit := limit_reached(config, inputs, start, dumped):
            check_finished(candidates.whole[0], config.settings(), limit)

        log_dir = Path(config.logger.log_dir).expanduser()
        closing.enter_context(claim_folder(log_dir, "logger.log_dir"))
        status = StatusFile(log_dir, last_step)
        closing.enter_context(status.recording_failure())
        if limit:
            logger.info("Nothing to do: %s has reached %s.", candidates.whole[0].folder, limit)
            status.update(step=start.total_steps, checkpoint=str(candidates.whole[0].folder))
            status.enter(FINISHED)
            return True
        if config.checkpointing.enabled:
            closing.enter_context(claim_folder(candidates.store.root, "checkpointing.checkpoint_dir"))
        if dumps.write_dir:
            closing.enter_context(claim_folder(dumps.write_dir, "grpo.rollout_dumps.write_dir"))
        teaching = find_teachers(config, plan, inputs.tokenizer)
        spec = replace(policy_spec(config, plan, resumes=bool(candidates.whole)), teaching=teaching)
        set_other_logs_aside(log_dir, start)
        tracker = Tracker(config.logger, config.settings(), last_step)
        closing.callback(tracker.close)
        logger.info("Starting %s. Logs are in %s.", plan.summary(), tracker.folder)

        if last_step < config.grpo.max_num_steps and not dumped:
            logger.info("The data lasts until step %d at most (grpo.max_num_epochs).", last_step)

        saving = config.checkpointing
        deadline = Deadline(saving.deadline_seconds, status.earlier.longest_step_s, saving.enabled)

        async def start_workers(supervisor: Supervisor) -> DeviceSharing:
            placement = await place(config, plan)
            if joins_a_cluster(config.cluster):
                status.enter("preflight")
                await _preflight(config, spec, inputs, supervisor).run(placement.policy + placement.engines)
            status.enter("loading")
            return await _start_workers(
                supervisor, config, plan, placement, spec, None if dumped else engine_spec(config, plan, inputs)
            )

        async def start_and_run(supervisor: Supervisor) -> None:
            if saving.enabled:
                deadline.catch_signals()
            if not (sharing := await deadline.unless_signalled(partial(start_workers, supervisor))):
                return
            report = _report(config, plan, tracker, sharing.policy, status)
            guard = _guard(config, plan, dumped)
            recovery = Recovery(sharing, supervisor, restarts, config.max_engine_restarts)
            updater = _updater(config, sharing, guard, report.timer)
            checkpoints = Checkpoints(config, candidates, plan.model, inputs, updater, recovery, status)
            supervisor.rescue = checkpoints.rescue if saving.enabled else None
            grpo = Grpo(
                config.grpo,
                dumped or batches_of(config, inputs, sharing.engines, report.timer),
                Dumps(DumpWriter(config, plan.model.architecture, inputs), sharing, tracker.folder, report.timer),
                Traces(sharing.policy, config.logger.trace_steps, tracker.folder),
                updater,
                NoRefit(recovery)
                if dumped
                else await _refit(config, spec, inputs, sharing, recovery, guard, report.timer),
                validator_of(config, inputs, sharing.engines, report.validation_timer),
                checkpoints,
                deadline,
                report,
                status,
            )
            try:
                await grpo.run()
            except RunError as error:
                sharing.explain(error)
                raise

        try:
            with ray_runtime(config.cluster):
                Supervisor(tracker.folder / "workers", config.cluster).run(start_and_run)
        except WorkerLost as error:
            if deadline.was_signalled:
                raise
            restarts.allow_for_policy(error, config)
            return False
        status.enter(PAUSED if deadline.reached else FINISHED)
    return True


def _preflight(config: Config, spec: PolicySpec, inputs: Inputs, supervisor: Supervisor) -> Preflight:
    names = [config.logger.log_dir, *[config.checkpointing.checkpoint_dir] * config.checkpointing.enabled]
    folders = [Path(name).expanduser().resolve() for name in names]
    # A node that has a folder of its own under that name does not see this run's lock in it.
    paths = [folder / ".lock" for folder in folders]
    for model in (spec, *(spec.teaching.teachers if spec.teaching else ())):
        paths += sorted(set((model.files or {}).values()))
    paths += filter(None, [spec.adapter_file])
    rewards = [
        path for name in inputs.environments for path in (scorer_path(config.env[name]), *config.env[name].tools)
    ]
    env_vars = config.policy.megatron_cfg.env_vars or {}
    return Preflight(paths, folders, rewards, env_vars, supervisor.log_folder, min(supervisor.timeout, MAX_SECONDS))


async def _start_workers(
    supervisor: Supervisor,
    config: Config,
    plan: Plan,
    placement: Placement,
    of_policy: PolicySpec,
    spec: EngineSpec | None,
) -> DeviceSharing:
    together = spec is not None and spec.asynchrony.max_age > 0  # otherwise the two groups take turns with the cores
    start_policy = partial(
        Policy.start,
        supervisor,
        of_policy,
        placement.policy,
        neighbours(placement.policy, placement.engines * together),
    )
    if spec is None:
        logger.info("The rollouts come from dumps, so no engine starts and no validation runs.")
        return DeviceSharing(await start_policy(), Engines([]))
    peers = neighbours(placement.engines, placement.policy * together)
    start_engines = partial(Engines.start, supervisor, layout=plan.engines, devices=placement.engines, peers=peers)
    memory = plan_memory(config, plan, placement.fullest_gpu)
    return await DeviceSharing.start(start_policy, start_engines, spec, memory)


def _report(config: Config, plan: Plan, tracker: Tracker, policy: Policy, status: StatusFile) -> Report:
    report = Report(tracker, NodeMonitor(config.logger, config.cluster), config, plan, policy.peak_flops)
    report.timer.on_phase, report.validation_timer.on_phase = status.enter, lambda _: status.enter("validation")
    return report


def _guard(config: Config, plan: Plan, dumped: DumpedBatches | None) -> Guard:
    guard = Guard.of(config.policy, plan.model.architecture)
    return replace(guard, last_step=dumped.last_fresh_step) if dumped else guard


def _updater(config: Config, sharing: DeviceSharing, guard: Guard, timer: Timer) -> Updater:
    make = partial(Distiller, recipe=config) if config.on_policy_distillation.enabled else Updater
    return make(
        sharing,
        guard,
        config.loss_fn,
        sampling_of(config.policy.generation),
        config.policy.train_global_batch_size,
        config.grpo.seq_logprob_error_threshold,
        config.policy.megatron_cfg.mtp_loss_scaling_factor,
        SkippedUpdates(config.grpo.nonfinite_gradient_window),
        timer,
    )


async def _refit(
    config: Config,
    spec: PolicySpec,
    inputs: Inputs,
    sharing: DeviceSharing,
    recovery: Recovery,
    guard: Guard,
    timer: Timer,
) -> Refit:
    policy, engines, generation, meetings = sharing.policy, sharing.engines, config.policy.generation, count()

    async def meet() -> WeightTransfer:
        store = None if generation.colocated.enabled else replace(policy.store, meeting=next(meetings))
        return await connect(spec, policy.workers, engines, store)

    context, cache_block = spec.config.max_total_sequence_length, await engines.cache_block()
    probe = probe_sequence(inputs.examples, inputs.tokenizer.encode, spec.model.architecture, context, cache_block)
    audited = sampling_of(generation) if config.asynchrony.max_age else None
    return Refit(meet, sharing, recovery, guard, probe, audited, timer, spec.model.lora)
