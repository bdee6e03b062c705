"""Building the offline loop's collaborators from a recipe."""

import math

from nemo_rl.algorithms.checkpoints import Checkpointer, RunData
from nemo_rl.algorithms.launch import Launch, Loop
from nemo_rl.algorithms.offline.batches import RowBatches
from nemo_rl.algorithms.offline.loop import Offline
from nemo_rl.algorithms.offline.metrics import OfflineMetrics
from nemo_rl.algorithms.offline.objectives import Dpo, OfflineObjective, RewardModel, Sft
from nemo_rl.algorithms.offline.reference import ReferenceLogprobs
from nemo_rl.algorithms.offline.update import OfflineUpdater
from nemo_rl.algorithms.offline.validation import OfflineValidator
from nemo_rl.data.offline_inputs import read_offline_inputs
from nemo_rl.policy.group import Policy
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.runtime.specs import policy_spec
from nemo_rl.runtime.start import Runtime
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.timer import Timer

_DECAY_STEPS = "policy.megatron_cfg.scheduler.lr_decay_iters"


class OfflineLaunch(Launch):
    def read_data(self) -> RunData:
        self.inputs = inputs = read_offline_inputs(self.config, self.plan.model)
        validation = [encoded.row for encoded in inputs.validation]
        return RunData(inputs.stream, validation, inputs.encoding.tokenizer, inputs.encoding.stop_tokens)

    def steps_left(self) -> int:
        return self.inputs.steps_left(self.config)

    def prepare(self) -> tuple[PolicySpec, None]:
        config, loop = self.config, self.config.loop
        if config.at(_DECAY_STEPS) == loop.max_num_steps:  # the schedule ends with the run, which epochs may end first
            steps = math.ceil(loop.max_num_epochs * len(self.data.stream.rows) / config.policy.train_global_batch_size)
            config = config.changed({_DECAY_STEPS: min(steps, loop.max_num_steps)})
        needs_starting_weights = config.dpo is not None  # they are its reference model
        return policy_spec(config, self.plan, bool(self.candidates.chosen) and not needs_starting_weights), None

    async def build_loop(self, runtime: Runtime, workers: WorkerGroups) -> Loop:
        config, inputs, policy, status = self.config, self.inputs, workers.policy, self.status
        assert config.offline
        metrics = OfflineMetrics(self.tracker, config, self.plan.devices, policy.peak_flops, self.restarts)
        metrics.timer.on_phase = status.enter
        validation_timer = Timer()
        validation_timer.on_phase = lambda _: status.enter("validation")
        objective, dropped = await self._objective(policy), len(inputs.dropped_validation)
        updater = OfflineUpdater(config, workers, objective, metrics.timer)
        loop = Offline(
            config=config.offline,
            batches=RowBatches(inputs.stream, config.policy.train_global_batch_size, metrics.timer),
            tracing=self.tracing(workers),
            updater=updater,
            validator=OfflineValidator(config.offline, inputs.validation, dropped, objective, policy, validation_timer),
            checkpoints=Checkpointer(config, self.candidates, self.data, updater, workers.give_to_policy, status),
            deadline=self.deadline,
            metrics=metrics,
            status=status,
        )
        return loop.run, loop.checkpoints

    async def _objective(self, policy: Policy) -> OfflineObjective:
        config, inputs = self.config, self.inputs
        if not config.dpo:
            return Sft(config.policy.megatron_cfg.mtp_loss_scaling_factor) if config.sft else RewardModel()
        reference = ReferenceLogprobs(policy, self.candidates.store.root if config.checkpointing.enabled else None)
        size, steps = config.policy.train_global_batch_size, self.last_step - self.candidates.start.total_steps
        self.status.enter("reference_logprobs")
        await self.deadline.unless_signalled(lambda: reference.precompute(inputs, size, steps))
        return Dpo(config.dpo, reference)
