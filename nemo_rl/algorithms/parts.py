"""From a recipe to the parts that training, scoring and generating have in common."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from nemo_rl.algorithms.batches import Batches
from nemo_rl.algorithms.inputs import Inputs
from nemo_rl.algorithms.rollouts import Rollouts, sampling_of
from nemo_rl.algorithms.validation import Validator
from nemo_rl.checkpointing.peft import find_adapter
from nemo_rl.config import Config
from nemo_rl.distributed.workers import RemoteWorker
from nemo_rl.generation.engine import EngineSpec, Loading
from nemo_rl.generation.group import Engines
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.fp8 import fp8_modules
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.sampling import Sampling
from nemo_rl.refit.coordinator import WeightTransfer
from nemo_rl.refit.transports import StoreAddress
from nemo_rl.tracking.timer import Timer


def policy_spec(config: Config, plan: Plan, resumes: bool = False) -> PolicySpec:
    policy, model = config.policy, plan.model
    files = None if policy.random_init else find_tensors(policy.model_name, model, policy.mtp_layers_needed)
    keeps_reference, start = config.loss_fn.reference_policy_kl_penalty > 0, policy.megatron_cfg.peft.restore_from
    adapter_file = find_adapter(start, model) if start and model.lora and not resumes else None
    return PolicySpec(policy, model, plan.policy, files, config.grpo.seed, keeps_reference, resumes, adapter_file)


def engine_spec(config: Config, plan: Plan, inputs: Inputs) -> EngineSpec:
    policy, generation = config.policy, config.policy.generation
    return EngineSpec(
        generation,
        plan.model,
        policy.engine_precision,
        plan.on_gpus,
        policy.generation_batch_size,
        inputs.stop_tokens,
        inputs.tokenizer.hf,
        Loading(plan.model.lora, fp8_modules(generation, plan.model), generation.vllm_cfg.pow2_weight_scaling_factors),
        policy.router_replay.enabled,
        config.asynchrony,
        bool(generation.stop_strings) or any(own.config.step for own in inputs.environments.values()),
        policy.megatron_cfg.deterministic_mode,
        config.cluster,
    )


async def connect(
    spec: PolicySpec, sources: Sequence[RemoteWorker], engines: Engines, store: StoreAddress | None
) -> WeightTransfer:
    dtype, bucket_bytes = spec.config.engine_precision, int(spec.config.generation.refit_bucket_mb * 2**20)
    return await WeightTransfer.connect(sources, engines.workers, spec.cargoes, dtype, bucket_bytes, store)


def rollouts_of(config: Config, inputs: Inputs, engines: Engines, timer: Timer) -> Rollouts:
    return Rollouts(
        engines,
        inputs,
        sampling_of(config.policy.generation),
        config.grpo.num_generations_per_prompt,
        config.policy.generation.max_new_tokens,
        config.policy.max_total_sequence_length,
        config.grpo.max_rollout_turns,
        seed=(config.grpo.seed, 0),
        timer=timer,
    )


def batches_of(config: Config, inputs: Inputs, engines: Engines, timer: Timer) -> Batches:
    rollouts, most = rollouts_of(config, inputs, engines, timer), config.asynchrony.max_generating
    limited = replace(rollouts, slots=asyncio.Semaphore(most)) if most else rollouts
    return Batches(inputs.prompts, limited, config.grpo, config.asynchrony)


def validator_of(config: Config, inputs: Inputs, engines: Engines, timer: Timer) -> Validator:
    generation = config.policy.generation
    rollouts = replace(
        rollouts_of(config, inputs, engines, timer),
        sampling=Sampling(generation.val_temperature, generation.val_top_p, generation.val_top_k),
        group_size=config.grpo.val_num_generations_per_prompt,
        seed=(config.grpo.seed, 1),
    )
    prompts, saving = inputs.validation if engines.workers else [], config.checkpointing
    ranks_by_pass_k = saving.enabled and saving.metric_name == "val:pass_k"
    return Validator(prompts, rollouts, config.grpo, inputs.overlong_validation, ranks_by_pass_k)
