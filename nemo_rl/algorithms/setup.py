"""Building the online loop's collaborators from a recipe."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nemo_rl.algorithms.checkpoints import Checkpointer, RunData
from nemo_rl.algorithms.distillation import Distiller, find_teachers
from nemo_rl.algorithms.dumper import Dumper
from nemo_rl.algorithms.grpo import Grpo
from nemo_rl.algorithms.launch import Launch, Loop
from nemo_rl.algorithms.metrics import StepMetrics
from nemo_rl.algorithms.mismatch.meter import MismatchMeter
from nemo_rl.algorithms.mismatch.quantisation import EngineRounding
from nemo_rl.algorithms.ppo import PpoUpdater, with_critic
from nemo_rl.algorithms.preparation import Preparer
from nemo_rl.algorithms.update import Updater
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.group import Engines
from nemo_rl.models.eagle import fetch_draft
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.sampling import Sampling
from nemo_rl.rollout.batches import Batches
from nemo_rl.rollout.dumps import DumpedBatches, DumpWriter
from nemo_rl.rollout.inputs import read_inputs
from nemo_rl.rollout.validation import Validator
from nemo_rl.runtime.guard import Guard
from nemo_rl.runtime.recovery import Recovery
from nemo_rl.runtime.refit import Refit
from nemo_rl.runtime.specs import policy_spec
from nemo_rl.runtime.start import Runtime
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.timer import Timer, if_it_lasts
from nemo_rl.tracking.tracker import claim_folder

logger = logging.getLogger(__name__)


class OnlineLaunch(Launch):
    def read_data(self) -> RunData:
        self.inputs = inputs = read_inputs(self.config, self.plan.model, self.closing)
        validation = [prompt.example for prompt in inputs.validation]
        return RunData(inputs.prompts, validation, inputs.tokenizer, inputs.stop_tokens)

    def steps_left(self) -> int:
        return self.inputs.last_step(self.config)

    @cached_property
    def dumped(self) -> DumpedBatches | None:
        if not self.config.online.rollout_dumps.read_dir:
            return None
        return DumpedBatches(self.config, self.plan.model.architecture, self.candidates.start.total_steps + 1)

    def other_files(self) -> list[Path]:
        files = {file for own in self.inputs.reward_models for file in (own.spec.files or {}).values()}
        if folder := self.config.policy.generation.delta_refit.folder:
            files.add(Path(folder).expanduser().resolve() / ".lock")  # shows that every node has this very folder
        if (name := self.config.policy.generation.draft_model) and not self.dumped:
            files.add(fetch_draft(name) / "config.json")
        return sorted(files)

    def limits(self) -> dict[str, bool]:
        validator = Validator.of(self.config, self.inputs, Engines([]), Timer())
        return super().limits() | {
            "grpo.max_num_epochs": not (self.dumped or self.inputs.prompts.remaining),
            "grpo.stop_at_validation_threshold": validator.is_good_enough(self.candidates.start.metrics or {}),
            "the last step in grpo.rollout_dumps.read_dir": bool(self.dumped and self.dumped.exhausted),
        }

    def prepare(self) -> tuple[PolicySpec, EngineSpec | None]:
        config, plan = self.config, self.plan
        if self.dumped:
            logger.info("The rollouts come from dumps, so no engine starts and no validation runs.")
        if folder := config.online.rollout_dumps.write_dir:
            self.closing.enter_context(claim_folder(folder, "grpo.rollout_dumps.write_dir"))
        if folder := config.policy.generation.delta_refit.folder:
            self.closing.enter_context(claim_folder(folder, "policy.generation.delta_refit.shared_dir"))
        distillation = find_teachers(config, plan, self.inputs.tokenizer)
        policy = replace(policy_spec(config, plan, resumes=bool(self.candidates.chosen)), distillation=distillation)
        policy = with_critic(policy, config, plan, self.inputs.tokenizer) if plan.critic else policy
        return policy, None if self.dumped else self.inputs.engine_spec(config, plan)

    async def build_loop(self, runtime: Runtime, workers: WorkerGroups) -> Loop:
        config, inputs, model, status = self.config, self.inputs, self.plan.model, self.status
        await inputs.start(runtime)
        metrics = StepMetrics(self.tracker, config, self.plan, workers.policy.peak_flops, self.restarts)
        metrics.timer.on_phase = enter = if_it_lasts(status.enter)
        metrics.validation_timer.on_phase = lambda _: enter("validation")
        guard = Guard.of(config.policy, model.architecture)
        guard = replace(guard, last_step=self.dumped.last_fresh_step) if self.dumped else guard

        refit = Refit.of(config, workers, guard, metrics.timer)
        if not self.dumped:
            refit.audit_sampling = Sampling.of(config.policy.generation) if config.asynchrony.max_age else None
            refit.probe = inputs.first_tokens(await refit.probe_length(config.policy.max_total_sequence_length))
        recovery = Recovery(refit, runtime.supervisor, self.restarts, config.max_engine_restarts)
        updater_class = PpoUpdater if config.ppo else Distiller if config.on_policy_distillation.enabled else Updater
        updater = updater_class(config, workers, guard, metrics.timer)
        updater.prove = recovery.prove
        rounding = await EngineRounding.of(config, workers)
        mismatch = MismatchMeter(
            config, workers, recovery, rounding, guard.step_limit, self.tracker.folder, metrics.timer
        )
        writer = DumpWriter(config, model.architecture, inputs)
        batches = self.dumped or Batches.of(config, inputs, workers.engines, metrics.timer)
        loop = Grpo(
            config=config.online,
            batches=batches,
            preparer=Preparer(config.online, batches, updater, metrics),
            dumps=Dumper(writer, workers, mismatch, self.tracker.folder, metrics.timer),
            mismatch=mismatch,
            tracing=self.tracing(workers),
            updater=updater,
            recovery=recovery,
            validator=Validator.of(config, inputs, workers.engines, metrics.validation_timer),
            checkpoints=Checkpointer(config, self.candidates, self.data, updater, recovery.end_engines, status),
            deadline=self.deadline,
            metrics=metrics,
            status=status,
        )
        return loop.run, loop.checkpoints
