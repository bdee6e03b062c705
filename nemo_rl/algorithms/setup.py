"""Building the loop's collaborators from a recipe, and taking them down again."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_rl.algorithms.checkpoints import Checkpointer
from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.algorithms.distillation import Distiller, find_teachers
from nemo_rl.algorithms.grpo import Grpo
from nemo_rl.algorithms.metrics import StepMetrics
from nemo_rl.algorithms.resuming import ResumeCandidates, fingerprint, set_other_logs_aside
from nemo_rl.algorithms.update import Updater
from nemo_rl.checkpointing.checkpoint import Progress
from nemo_rl.config import Config
from nemo_rl.config.import_paths import absolute
from nemo_rl.distributed.network import joins_a_cluster
from nemo_rl.errors import RunError, WorkerLost
from nemo_rl.generation.group import Engines
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.sampling import Sampling
from nemo_rl.rollout.batches import Batches
from nemo_rl.rollout.dumps import DumpedBatches, Dumps, DumpWriter
from nemo_rl.rollout.inputs import Inputs, read_inputs
from nemo_rl.rollout.validation import Validator
from nemo_rl.runtime.guard import Guard
from nemo_rl.runtime.recovery import Recovery, Restarts
from nemo_rl.runtime.refit import Refit
from nemo_rl.runtime.specs import policy_spec
from nemo_rl.runtime.start import Runtime, run
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.phases import phase
from nemo_rl.tracking.status import FINISHED, PAUSED, StatusFile
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker, claim_folder

logger = logging.getLogger(__name__)


def train(config: Config, plan: Plan) -> None:
    """When a policy rank fails, the run resumes, just as it would if the command were given again."""
    restarts = Restarts()
    while not _launch(config, plan, restarts):
        pass


def _launch(config: Config, plan: Plan, restarts: Restarts) -> bool:
    """Returns whether the run came to its end."""
    saving, dumps = config.checkpointing, config.grpo.rollout_dumps
    with ExitStack() as closing:
        with phase("reading the data and the tokenizer"):
            inputs = read_inputs(config, plan.model, closing)
        held_out = fingerprint([prompt.example for prompt in inputs.validation]) if inputs.validation else None
        candidates = ResumeCandidates.find(config, plan.model, fingerprint(inputs.examples), held_out)
        start = candidates.start
        inputs.prompts.position = start.consumed_samples
        last_step = min(config.grpo.max_num_steps, start.total_steps + inputs.last_step(config))
        dumped = DumpedBatches(config, plan.model.architecture, start.total_steps + 1) if dumps.read_dir else None
        limit = _limit_reached(config, inputs, start, dumped)
        finished = candidates.check_finished(limit) if limit else None

        log_dir = Path(config.logger.log_dir).expanduser()
        closing.enter_context(claim_folder(log_dir, "logger.log_dir"))
        status = StatusFile(log_dir, last_step)
        closing.enter_context(status.recording_failure())
        if finished:
            logger.info("Nothing to do: %s has reached %s.", finished.folder, limit)
            status.update(step=start.total_steps, checkpoint=str(finished.folder))
            status.enter(FINISHED)
            return True
        if saving.enabled:
            closing.enter_context(claim_folder(candidates.store.root, "checkpointing.checkpoint_dir"))
        if dumps.write_dir:
            closing.enter_context(claim_folder(dumps.write_dir, "grpo.rollout_dumps.write_dir"))
        distillation = find_teachers(config, plan, inputs.tokenizer)
        spec = replace(policy_spec(config, plan, resumes=bool(candidates.chosen)), distillation=distillation)
        set_other_logs_aside(log_dir, candidates)
        tracker = Tracker(config.logger, candidates.settings, last_step)
        closing.callback(tracker.close)
        logger.info("Starting %s. Logs are in %s.", plan.summary(), tracker.folder)
        if dumped:
            logger.info("The rollouts come from dumps, so no engine starts and no validation runs.")
        elif last_step < config.grpo.max_num_steps:
            logger.info("The data lasts until step %d at most (grpo.max_num_epochs).", last_step)

        deadline = Deadline(saving.deadline_seconds, status.earlier.longest_step_s, saving.enabled)
        launch = _TrainingRun(config, plan, inputs, spec, dumped, candidates, tracker, status, deadline, restarts)
        try:
            run(config, plan, tracker.folder, launch.run)
        except WorkerLost as error:
            if deadline.was_signalled:
                raise
            restarts.allow_for_policy(error, config)
            return False
        status.enter(PAUSED if deadline.reached else FINISHED)
    return True


def _limit_reached(config: Config, inputs: Inputs, start: Progress, dumped: DumpedBatches | None) -> str | None:
    """The key that leaves a resumed run nothing to do, if one does."""
    if not (start.total_steps and start.is_complete):
        return None
    validator = Validator.of(config, inputs, Engines([]), Timer())
    limits = {
        "grpo.max_num_steps": start.total_steps >= config.grpo.max_num_steps,
        "grpo.max_num_epochs": not (dumped or inputs.prompts.remaining),
        "grpo.stop_at_validation_threshold": validator.is_good_enough(start.metrics or {}),
        "the last step in grpo.rollout_dumps.read_dir": dumped and dumped.exhausted,
    }
    return next((key for key, is_reached in limits.items() if is_reached), None)


@dataclass(frozen=True)
class _TrainingRun:
    """All that was read and checked before a worker starts."""

    config: Config
    plan: Plan
    inputs: Inputs
    policy: PolicySpec
    dumped: DumpedBatches | None
    candidates: ResumeCandidates
    tracker: Tracker
    status: StatusFile
    deadline: Deadline
    restarts: Restarts

    async def run(self, runtime: Runtime) -> None:
        if self.config.checkpointing.enabled:
            self.deadline.catch_signals()
        if workers := await self.deadline.unless_signalled(lambda: self._start_workers(runtime)):
            grpo = await self._build_loop(runtime, workers)
            runtime.supervisor.rescue = grpo.checkpoints.rescue if self.config.checkpointing.enabled else None
            try:
                await grpo.run()
            except RunError as error:
                workers.explain(error)
                raise

    async def _start_workers(self, runtime: Runtime) -> WorkerGroups:
        config = self.config
        names = [config.logger.log_dir, *[config.checkpointing.checkpoint_dir] * config.checkpointing.enabled]
        folders = [Path(name).expanduser().resolve() for name in names]
        locks = [folder / ".lock" for folder in folders]  # a node with another folder of that name does not see them
        self.status.enter("preflight" if joins_a_cluster(config.cluster) else "loading")
        functions = [absolute(path) for path in config.functions().values()]
        placement = await runtime.reserve_devices(self.policy, folders, locks, functions)
        self.status.enter("loading")
        engine = None if self.dumped else self.inputs.engine_spec(config, self.plan)
        return await runtime.start(placement, self.policy, engine)

    async def _build_loop(self, runtime: Runtime, workers: WorkerGroups) -> Grpo:
        config, inputs, model, status = self.config, self.inputs, self.plan.model, self.status
        metrics = StepMetrics(self.tracker, config, self.plan, workers.policy.peak_flops, self.restarts)
        metrics.timer.on_phase = status.enter
        metrics.validation_timer.on_phase = lambda _: status.enter("validation")
        guard = Guard.of(config.policy, model.architecture)
        guard = replace(guard, last_step=self.dumped.last_fresh_step) if self.dumped else guard

        refit = Refit.of(config, workers, guard, metrics.timer)
        if not self.dumped:
            refit.audit_sampling = Sampling.of(config.policy.generation) if config.asynchrony.max_age else None
            refit.probe = inputs.first_tokens(await refit.probe_length(config.policy.max_total_sequence_length))
        recovery = Recovery(refit, runtime.supervisor, self.restarts, config.max_engine_restarts)
        updater_class = Distiller if config.on_policy_distillation.enabled else Updater
        updater = updater_class(config, workers, guard, metrics.timer)
        return Grpo(
            config=config.grpo,
            batches=self.dumped or Batches.of(config, inputs, workers.engines, metrics.timer),
            dumps=Dumps(DumpWriter(config, model.architecture, inputs), workers, self.tracker.folder, metrics.timer),
            tracing=lambda step: workers.policy.tracing(step, config.logger.trace_steps, self.tracker.folder),
            updater=updater,
            recovery=recovery,
            validator=Validator.of(config, inputs, workers.engines, metrics.validation_timer),
            checkpoints=Checkpointer(config, self.candidates, model, inputs, updater, recovery, status),
            deadline=self.deadline,
            metrics=metrics,
            status=status,
        )
