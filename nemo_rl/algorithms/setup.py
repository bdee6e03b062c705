"""Building the loop's collaborators from a recipe, and taking them down again."""

import asyncio
import logging
from contextlib import ExitStack
from dataclasses import replace

from nemo_rl.algorithms.batches import Batches
from nemo_rl.algorithms.grpo import Grpo
from nemo_rl.algorithms.guard import Guard
from nemo_rl.algorithms.inputs import Inputs, read_inputs
from nemo_rl.algorithms.refit import Refit, probe_sequence
from nemo_rl.algorithms.report import Report
from nemo_rl.algorithms.rollouts import Rollouts
from nemo_rl.algorithms.update import Updater
from nemo_rl.algorithms.validation import Validator
from nemo_rl.config import Config
from nemo_rl.distributed.placement import reserve
from nemo_rl.distributed.runtime import ray_runtime
from nemo_rl.distributed.workers import Supervisor
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.group import Engines
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.group import Policy
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.sampling import Sampling
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.tracking.tracker import Tracker

logger = logging.getLogger(__name__)


def train(config: Config, plan: Plan) -> None:
    with ExitStack() as closing:
        inputs = read_inputs(config, plan.model, closing)
        specs = _policy_spec(config, plan), engine_spec(config, plan, inputs)
        tracker = Tracker(config.logger, config.settings(), inputs.last_step(config))
        closing.callback(tracker.close)
        logger.info("Starting %s. Logs are in %s.", plan.summary(), tracker.folder)

        async def start_and_run(supervisor: Supervisor) -> None:
            devices = await reserve(config.cluster, plan.devices)
            policy, engines = await asyncio.gather(
                Policy.start(supervisor, specs[0], devices[: plan.policy.ranks], config.cluster.timeout_s),
                Engines.start(supervisor, specs[1], plan.engines, devices[-plan.engines.ranks :]),
            )
            grpo = await _assemble(config, plan, inputs, tracker, policy, engines)
            await grpo.run()

        with ray_runtime(config.cluster):
            asyncio.run(Supervisor(tracker.folder / "workers", config.cluster.timeout_s).supervise(start_and_run))


def _policy_spec(config: Config, plan: Plan) -> PolicySpec:
    policy = config.policy
    files = (
        None if policy.random_init else find_tensors(policy.model_name, plan.model, policy.megatron_cfg.mtp_num_layers)
    )
    keeps_reference = config.loss_fn.reference_policy_kl_penalty > 0
    return PolicySpec(policy, plan.model, plan.policy, files, config.grpo.seed, keeps_reference)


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


async def _assemble(
    config: Config, plan: Plan, inputs: Inputs, tracker: Tracker, policy: Policy, engines: Engines
) -> Grpo:
    grpo, generation, model = config.grpo, config.policy.generation, plan.model
    context, precision = config.policy.max_total_sequence_length, config.policy.engine_precision
    report = Report(tracker, grpo, plan, policy.peak_flops)
    guard = Guard.of(generation.guard, model.architecture, {config.policy.precision, precision})
    sampling = Sampling(generation.temperature, generation.top_p, generation.top_k)
    training = Rollouts(
        engines,
        inputs.environments,
        inputs.tokenizer,
        sampling,
        grpo.num_generations_per_prompt,
        generation.max_new_tokens,
        context,
        seed=(grpo.seed, 0),
        timer=report.timer,
    )
    validation = replace(
        training,
        sampling=Sampling(generation.val_temperature, generation.val_top_p, generation.val_top_k),
        group_size=grpo.val_num_generations_per_prompt,
        seed=(grpo.seed, 1),
        timer=report.validation_timer,
    )
    updater = Updater(
        policy,
        engines,
        guard,
        config.loss_fn,
        sampling,
        config.policy.train_global_batch_size,
        grpo.seq_logprob_error_threshold,
        config.policy.megatron_cfg.mtp_loss_scaling_factor,
        report.timer,
    )
    bucket_bytes, store = int(generation.refit_bucket_mb * 2**20), None if plan.colocated else policy.store
    transfer = await WeightTransfer.connect(
        policy.workers, engines.workers, model.weights, precision, bucket_bytes, store
    )
    probe = probe_sequence(
        inputs.examples, inputs.tokenizer.encode, model.architecture, context, await engines.cache_block()
    )
    refit = Refit(transfer, policy, engines, guard, probe, report.timer)
    batches, validator = Batches(inputs.prompts, training, grpo), Validator(inputs.validation, validation, grpo)
    return Grpo(grpo, batches, updater, refit, validator, report)
