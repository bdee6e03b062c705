"""FP8 as a cause of mismatch: how the engines round, and whether the trainer can do the same."""

from dataclasses import dataclass

from nemo_rl.algorithms.mismatch.causes import Assessment, Presence
from nemo_rl.config import Config
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.distributed.workers import call_all
from nemo_rl.generation.engine import Engine
from nemo_rl.models.fp8 import BLOCK
from nemo_rl.models.model import Model
from nemo_rl.models.table import Weight
from nemo_rl.planning.fp8 import fp8_modules
from nemo_rl.planning.fp8_training import training_modules
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.runtime.worker_groups import WorkerGroups

_FP8, _VLLM = "policy.megatron_cfg.fp8_cfg.enabled", "policy.generation.vllm_cfg"


@dataclass(frozen=True)
class EngineRounding:
    """As far as the trainer can repeat it."""

    powers_of_two: bool  # the scales of the weights
    activations: bool

    @classmethod
    async def of(cls, config: Config, workers: WorkerGroups) -> "EngineRounding":
        """vLLM decides for itself whether to use DeepGEMM, whose rounding of activations is the trainer's too."""
        generation = config.policy.generation
        if not generation.in_fp8:
            return cls(False, False)
        if config.policy.megatron_cfg.fp8_cfg.enabled:
            return cls(True, generation.engine.fp8_kernels)
        answers = await call_all(workers.engines.workers, Engine.destinations)
        if any(destination.needs_powers_of_two for own in answers for destination in own):
            return cls(True, await workers.policy.workers[0].call(PolicyWorker.is_on_hopper))
        return cls(generation.vllm_cfg.pow2_weight_scaling_factors, False)


def quantisation(config: Config, model: Model, rounding: EngineRounding) -> Assessment:
    generation = config.policy.generation
    has_products = generation.in_fp8 and generation.engine.fp8_kernels
    unrounded = f"{_VLLM}.precision={config.policy.precision}"
    if model.quantisation and has_products:
        note = "Both sides hold the same FP8 base. Only the engine rounds its activations, and the trainer cannot."
        if model.quantisation.is_published:
            return Assessment(Presence.UNMEASURABLE, f"{note} Compare a run without peft.base_precision and FP8.")
        return Assessment(Presence.UNMEASURABLE, f"{note} Compare a run with {unrounded}, which removes it.", unrounded)
    if config.policy.megatron_cfg.fp8_cfg.enabled:
        return _with_fp8_training(config, model)
    if model.quantisation or not generation.in_fp8:
        return Assessment(Presence.ABSENT, "The engine's weights are the trainer's, and are not rounded again.")
    if obstacle := _obstacle(config, model, rounding):
        return Assessment(Presence.UNMEASURABLE, f"{obstacle} {unrounded} removes it.", unrounded)
    if rounding.activations:
        note = f"The engine's products are in FP8. {_FP8}=true removes it, and so does {unrounded}."
        return Assessment(Presence.MEASURABLE, note, f"{_FP8}=true")
    left = " The rounding of its activations stays in the rest." * has_products
    return Assessment(Presence.MEASURABLE, f"The engine's weights are in FP8.{left} {unrounded} removes it.", unrounded)


def _with_fp8_training(config: Config, model: Model) -> Assessment:
    generation = config.policy.generation
    if not generation.in_fp8:
        note = f"The trainer's products are in FP8, and the engine's are not. {_FP8}=false removes it."
        return Assessment(Presence.MEASURABLE, note, f"{_FP8}=false")
    if not generation.engine.fp8_kernels:
        both = f"{_FP8}=false {_VLLM}.precision={config.policy.precision}"
        note = f"The trainer rounds its activations to FP8 too, and this engine only its weights. {both} removes it."
        return Assessment(Presence.MEASURABLE, note, both)
    if training_modules(config.policy, model) != fp8_modules(generation, model):
        override = "policy.megatron_cfg.first_last_layers_bf16=false"
        note = f"The trainer keeps layers out of FP8 that the engine does not. {override} removes it."
        return Assessment(Presence.MEASURABLE, note, override)
    return Assessment(Presence.REMOVED, f"With {_FP8}, the trainer rounds to FP8 as the engine does.")


def _obstacle(config: Config, model: Model, rounding: EngineRounding) -> str | None:
    """With scales other than the engine's, the trainer would add a rounding of its own."""
    generation, modules = config.policy.generation, fp8_modules(config.policy.generation, model)
    if config.policy.megatron_cfg.distributed_data_parallel_config.use_custom_fsdp:
        return "Under FSDP, the trainer cannot round its weights as the engine does."
    if rounding.powers_of_two:
        return None
    if generation.engine.fp8_kernels and config.online.rollout_dumps.read_dir:
        return "Only the engine knows its FP8 scales, so see the run that wrote the dumps."
    if any(_cuts_a_block(w, config.policy.megatron_cfg) for w in model.served_outline if w.module in modules):
        return f"The trainer's shards cut FP8's blocks. To measure it, set {_VLLM}.pow2_weight_scaling_factors=true."
    return None


def _cuts_a_block(weight: Weight, config: MegatronConfig) -> bool:
    ranks = config.tensor_model_parallel_size if weight.expert is None else config.expert_tensor_parallel_size
    return ranks > 1 and weight.split is not None and weight.shape[weight.split] % (ranks * BLOCK) > 0
