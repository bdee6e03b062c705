"""What replay, LoRA and Megatron's kernels ask of the model and of other settings."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.megatron import SPARSE_KERNEL
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.architecture import LatentAttention, Mamba
from nemo_rl.models.model import Model
from nemo_rl.models.targets import PEFT
from nemo_rl.planning.drafts import draft_problems
from nemo_rl.planning.indexer import INDEXER_REPLAY, indexer_replay_problems

_REPLAY, _VLLM, _KWARGS = "policy.router_replay.enabled", "policy.generation.vllm_cfg", "policy.generation.vllm_kwargs"
_SAMPLING_REPLAY = "policy.sampling_replay.enabled"


def feature_problems(policy: PolicyConfig, model: Model | None, on_gpus: bool) -> Iterator[Problem]:
    if policy.megatron_cfg.sparse_attention_kernel != "triton":
        for cause in _against_megatrons_kernel(policy, model, on_gpus):
            yield Problem(SPARSE_KERNEL, cause, "Use triton.", fixes=({SPARSE_KERNEL: "triton"},))
    yield from _replay_problems(policy, model) if policy.router_replay.enabled else ()
    if policy.indexer_replay.enabled:
        yield from indexer_replay_problems(policy, model)
        yield from _capture_problems(policy, INDEXER_REPLAY, "choices of the indexer")
    yield from draft_problems(policy, model) if policy.generation.speculation else ()
    yield from _lora_problems(policy, model) if model and policy.generation.engine.shards else ()
    yield from _engine_limits(policy, model)
    yield from _switched_off_in_vllm(policy)


def kept_set_advice(policy: PolicyConfig) -> Iterator[Problem]:
    """Warns where the trainer will apply top-k and top-p to its own logits, though the recipe asks for replay."""
    if policy.sampling_replay.enabled and (obstacle := policy.kept_sets_obstacle):
        cause = f"The trainer computes its own kept sets, which may differ from the engine's, since {obstacle}."
        yield Problem(_SAMPLING_REPLAY, cause, "Change that, or turn this off.")


def _against_megatrons_kernel(policy: PolicyConfig, model: Model | None, on_gpus: bool) -> Iterator[str]:
    if not on_gpus or policy.precision != "bfloat16":
        yield "Megatron's kernels need GPUs and bfloat16."
    if policy.megatron_cfg.deterministic_mode:
        yield "Megatron's kernels promise no order for their sums, as deterministic_mode would need."
    if "attention" in policy.megatron_cfg.reference_kernels:
        yield "reference_kernels asks for plain torch in the same place."
    if model:
        shape = model.architecture.attention
        if not (isinstance(shape, LatentAttention) and shape.indexer):
            yield "The model has no sparse attention."
        elif (shape.kv_rank, shape.rope_dim, shape.indexer.top_k % 64) != (512, 64, 0):
            yield "Megatron's kernels need latents of 512 + 64, and an index_topk that 64 divides."


def _engine_limits(policy: PolicyConfig, model: Model | None) -> Iterator[Problem]:
    generation, engine = policy.generation, policy.generation.engine
    if (most := engine.max_stop_strings) and len(generation.stop_strings or ()) > most:
        yield Problem("policy.generation.stop_strings", f"The engine takes at most {most}.", "Give fewer.")
    if (hottest := engine.max_temperature) and max(generation.temperature, generation.val_temperature) > hottest:
        name = "temperature" if generation.temperature > hottest else "val_temperature"  # which follows the first
        yield Problem(f"policy.generation.{name}", f"The engine samples at {hottest} or below.", "Lower it.")
    recurrent = model.architecture.linear_attention if model and engine.sets_precision else None
    if recurrent and not isinstance(recurrent, Mamba) and policy.engine_precision == "float32":
        key, cause = f"{_VLLM}.precision", f"vLLM's {recurrent.name} has no float32."
        yield Problem(key, cause, "Set it to bfloat16.", ("policy.precision",), ({key: "bfloat16"},))


def _switched_off_in_vllm(policy: PolicyConfig) -> Iterator[Problem]:
    """Arguments that a feature needs, and `vllm_kwargs` turns off. `argument_problems` refuses turning them on."""
    peft, kwargs = policy.megatron_cfg.peft, policy.generation.engine_kwargs
    replay = _REPLAY if policy.router_replay.enabled else INDEXER_REPLAY
    needed = {
        "enable_return_routed_experts": (replay, policy.router_replay.enabled or policy.indexer_replay.enabled),
        "return_sampling_mask": (_SAMPLING_REPLAY, "kept_sets" in policy.replay_kinds),
        "enable_lora": (f"{PEFT}.enabled", peft.enabled),
        "max_lora_rank": (f"{PEFT}.enabled", peft.enabled),
        "lora_target_modules": (f"{PEFT}.enabled", peft.enabled),
        "enable_moe_shared_loras": (f"{PEFT}.expert_layout", peft.enabled and peft.expert_layout == "shared_outer"),
    }
    for name, (feature, is_on) in needed.items():
        if is_on and name in kwargs and not kwargs[name]:
            yield Problem(f"{_KWARGS}.{name}", f"Refused: {feature} needs this argument.", "Remove it.", (feature,))


def _replay_problems(policy: PolicyConfig, model: Model | None) -> Iterator[Problem]:
    if model and not model.architecture.route_shape:
        yield Problem(_REPLAY, "The model has no experts.", "Turn it off.", fixes=({_REPLAY: False},))
    yield from _capture_problems(policy, _REPLAY, "routed experts")


def _capture_problems(policy: PolicyConfig, replay: str, choices: str) -> Iterator[Problem]:
    vllm, engine, kwargs = policy.generation.vllm_cfg, policy.generation.engine, policy.generation.engine_kwargs
    obstacles = {
        f"{_VLLM}.pipeline_parallel_size": (engine.shards and vllm.pipeline_parallel_size > 1, 1),
        f"{_VLLM}.enable_prefix_caching": (engine.paged_cache and vllm.enable_prefix_caching is False, True),
    }
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        obstacles[f"{_KWARGS}.{name}"] = kwargs.get(name, 1) != 1, 1
    for key, (is_set, value) in obstacles.items():
        if is_set:
            cause = f"Refused: with this setting vLLM cannot return the {choices} that are to be replayed."
            yield Problem(key, cause, f"Remove it, or turn off {replay}.", (replay,), ({key: value},))


def _lora_problems(policy: PolicyConfig, model: Model) -> Iterator[Problem]:
    lora, vllm, kwargs = model.lora, policy.generation.vllm_cfg, policy.generation.engine_kwargs
    adapted = [weight for weight in model.served_outline if lora and lora.adapts(weight) and not lora.merges(weight)]
    tensor, expert, peft = f"{_VLLM}.tensor_parallel_size", f"{_VLLM}.expert_parallel_size", f"{PEFT}.enabled"
    if adapted and 1 < vllm.tensor_parallel_size < vllm.expert_parallel_size:
        cause = "The tensor ranks of data-parallel engines divide their tokens, and vLLM's adapters cannot follow that."
        fixes = {tensor: vllm.expert_parallel_size}, {expert: vllm.tensor_parallel_size}
        yield Problem(expert, cause, f"Make it equal to {tensor}.", (tensor, peft), fixes)
    if vllm.expert_parallel_size > 1 and any(weight.expert is not None for weight in adapted):
        needs = {"all2all_backend": ("auto", "allgather_reducescatter"), "expert_placement_strategy": ("linear",)}
        for name in (name for name, values in needs.items() if kwargs.get(name, values[0]) not in values):
            cause = f"vLLM adapts parallel experts only with {needs[name][-1]}."
            yield Problem(f"{_KWARGS}.{name}", cause, "Remove it.", (peft,))
