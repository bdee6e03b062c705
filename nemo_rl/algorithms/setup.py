"""Building the loop's collaborators from a recipe, and taking them down again."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from nemo_rl.algorithms.batches import Batches
from nemo_rl.algorithms.checkpoints import Candidates, Checkpoints
from nemo_rl.algorithms.deadline import Deadline
from nemo_rl.algorithms.grpo import Grpo
from nemo_rl.algorithms.guard import Guard
from nemo_rl.algorithms.inputs import Inputs, read_inputs
from nemo_rl.algorithms.refit import Refit, probe_sequence
from nemo_rl.algorithms.report import Report
from nemo_rl.algorithms.rollouts import Rollouts
from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.algorithms.update import Updater
from nemo_rl.algorithms.validation import Validator
from nemo_rl.config import Config
from nemo_rl.distributed.monitor import NodeMonitor
from nemo_rl.distributed.network import joins_a_cluster
from nemo_rl.distributed.placement import Placement, place
from nemo_rl.distributed.preflight import MAX_SECONDS, Preflight
from nemo_rl.distributed.runtime import ray_runtime
from nemo_rl.distributed.workers import RemoteWorker, Supervisor
from nemo_rl.environments.functions import reward_path
from nemo_rl.errors import RunError
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.group import Engines
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.group import Policy
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.sampling import Sampling
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.refit.transports import StoreAddress
from nemo_rl.tracking.status import FINISHED, PAUSED, StatusFile
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker, claim_folder

logger = logging.getLogger(__name__)


def train(config: Config, plan: Plan) -> None:
    with ExitStack() as closing:
        inputs = read_inputs(config, plan.model, closing)
        candidates = Candidates.find(config, plan.model)
        closing.enter_context(claim_folder(config.logger.log_dir, "logger.log_dir"))
        status = StatusFile(Path(config.logger.log_dir).expanduser(), inputs.last_step(config))
        closing.enter_context(status.recording_failure())
        if config.checkpointing.enabled:
            closing.enter_context(claim_folder(candidates.store.root, "checkpointing.checkpoint_dir"))
        specs = _policy_spec(config, plan, resumes=bool(candidates.whole)), engine_spec(config, plan, inputs)
        tracker = Tracker(config.logger, config.settings(), inputs.last_step(config))
        closing.callback(tracker.close)
        logger.info("Starting %s. Logs are in %s.", plan.summary(), tracker.folder)

        async def start_and_run(supervisor: Supervisor) -> None:
            saving = config.checkpointing
            deadline = Deadline(saving.deadline_seconds, status.earlier.longest_step_s, saving.enabled)
            if saving.enabled:
                deadline.catch_signals()
            placement = await place(config, plan)
            if joins_a_cluster(config.cluster):
                status.enter("preflight")
                await _preflight(config, specs[0], inputs, supervisor).run(placement.policy + placement.engines)
            status.enter("loading")
            sharing = await _start_workers(supervisor, plan, placement, *specs)
            grpo = await _assemble(config, plan, inputs, tracker, sharing, candidates, deadline, status)
            try:
                await grpo.run()
            except RunError:
                await grpo.checkpoints.salvage()
                raise
            status.enter(PAUSED if deadline.reached else FINISHED)

        with ray_runtime(config.cluster):
            asyncio.run(Supervisor(tracker.folder / "workers", config.cluster.timeout_s).supervise(start_and_run))


def _policy_spec(config: Config, plan: Plan, resumes: bool) -> PolicySpec:
    policy, mtp_layers = config.policy, config.policy.megatron_cfg.mtp_num_layers
    files = None if policy.random_init else find_tensors(policy.model_name, plan.model, mtp_layers)
    keeps_reference = config.loss_fn.reference_policy_kl_penalty > 0
    return PolicySpec(policy, plan.model, plan.policy, files, config.grpo.seed, keeps_reference, resumes)


def engine_spec(config: Config, plan: Plan, inputs: Inputs) -> EngineSpec:
    generation = config.policy.generation
    return EngineSpec(
        generation,
        plan.model.hf_config,
        config.policy.engine_precision,
        plan.on_gpus,
        config.policy.generation_batch_size,
        inputs.stop_tokens,
        inputs.tokenizer.hf if generation.stop_strings else None,
    )


def _preflight(config: Config, spec: PolicySpec, inputs: Inputs, supervisor: Supervisor) -> Preflight:
    names = [config.logger.log_dir, *[config.checkpointing.checkpoint_dir] * config.checkpointing.enabled]
    folders = [Path(name).expanduser().resolve() for name in names]
    # A node that has a folder of its own under that name does not see this run's lock in it.
    paths = [*(folder / ".lock" for folder in folders), *sorted(set((spec.files or {}).values()))]
    rewards = [reward_path(config.env[name]) for name in inputs.environments]
    env_vars = config.policy.megatron_cfg.env_vars or {}
    return Preflight(paths, folders, rewards, env_vars, supervisor.log_folder, min(supervisor.timeout, MAX_SECONDS))


async def _start_workers(
    supervisor: Supervisor, plan: Plan, placement: Placement, policy_spec: PolicySpec, spec: EngineSpec
) -> DeviceSharing:
    starting = asyncio.ensure_future(Engines.start(supervisor, spec, plan.engines, placement.engines))
    shares_gpus_with_vllm = plan.on_gpus and plan.colocated and spec.config.backend == "vllm"
    if shares_gpus_with_vllm:
        await (await starting).make_room()  # vLLM sizes its cache from the free memory that it measures
    policy, engines = await asyncio.gather(Policy.start(supervisor, policy_spec, placement.policy), starting)
    return DeviceSharing(policy, engines, plan.offloads_policy(spec.config))


async def connect(
    config: Config, plan: Plan, sources: Sequence[RemoteWorker], engines: Engines, store: StoreAddress | None
) -> WeightTransfer:
    dtype, bucket_bytes = config.policy.engine_precision, int(config.policy.generation.refit_bucket_mb * 2**20)
    return await WeightTransfer.connect(sources, engines.workers, plan.model.weights, dtype, bucket_bytes, store)


def _rollouts(config: Config, inputs: Inputs, engines: Engines, timer: Timer) -> Rollouts:
    generation = config.policy.generation
    return Rollouts(
        engines,
        inputs.environments,
        inputs.tokenizer,
        Sampling(generation.temperature, generation.top_p, generation.top_k),
        config.grpo.num_generations_per_prompt,
        generation.max_new_tokens,
        config.policy.max_total_sequence_length,
        seed=(config.grpo.seed, 0),
        timer=timer,
    )


def validator_of(config: Config, inputs: Inputs, engines: Engines, timer: Timer) -> Validator:
    generation = config.policy.generation
    rollouts = replace(
        _rollouts(config, inputs, engines, timer),
        sampling=Sampling(generation.val_temperature, generation.val_top_p, generation.val_top_k),
        group_size=config.grpo.val_num_generations_per_prompt,
        seed=(config.grpo.seed, 1),
    )
    return Validator(inputs.validation, rollouts, config.grpo)


async def _assemble(
    config: Config,
    plan: Plan,
    inputs: Inputs,
    tracker: Tracker,
    sharing: DeviceSharing,
    candidates: Candidates,
    deadline: Deadline,
    status: StatusFile,
) -> Grpo:
    policy, engines, settings, architecture = sharing.policy, sharing.engines, config.policy, plan.model.architecture
    report = Report(tracker, NodeMonitor(config.logger, config.cluster), config.grpo, plan, policy.peak_flops)
    report.timer.on_phase, report.validation_timer.on_phase = status.enter, lambda _: status.enter("validation")
    guard = Guard.of(settings.generation.guard, architecture, {settings.precision, settings.engine_precision})
    rollouts = _rollouts(config, inputs, engines, report.timer)
    transfer = await connect(config, plan, policy.workers, engines, None if plan.colocated else policy.store)
    context, cache_block = settings.max_total_sequence_length, await engines.cache_block()
    probe = probe_sequence(inputs.examples, inputs.tokenizer.encode, architecture, context, cache_block)
    return Grpo(
        config.grpo,
        Batches(inputs.prompts, rollouts, config.grpo),
        Updater(
            sharing,
            guard,
            config.loss_fn,
            rollouts.sampling,
            settings.train_global_batch_size,
            config.grpo.seq_logprob_error_threshold,
            settings.megatron_cfg.mtp_loss_scaling_factor,
            report.timer,
        ),
        Refit(transfer, sharing, guard, probe, report.timer),
        validator_of(config, inputs, engines, report.validation_timer),
        Checkpoints(config, candidates, plan.model, inputs, sharing, report.timer, status),
        deadline,
        report,
        status,
    )
