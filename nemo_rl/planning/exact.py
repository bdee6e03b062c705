"""What exact mode refuses: each operation that the trainer cannot compute as vLLM does, to the bit."""

from collections.abc import Iterator

from nemo_rl.config import Config
from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.architecture import LatentAttention, LinearScaling
from nemo_rl.models.model import Model

EXACT = "policy.generation.exact"
# Batch-invariant kernels, and CUDA graphs without torch.compile, whose generated kernels the trainer could not call.
EXACT_VARIABLES = {"VLLM_BATCH_INVARIANT": "1", "VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}

_GENERATION, _MEGATRON = "policy.generation", "policy.megatron_cfg"
_VLLM = f"{_GENERATION}.vllm_cfg"
_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "glm4_moe")
_KERNEL_CHOICES = """
attention_backend attention_config kernel_config moe_backend linear_backend ir_op_priority model_impl
model_class_overrides enable_batch_sharded_sampling logits_processors masked_token_ids
decode_context_parallel_size prefill_context_parallel_size
"""
VOCABULARY_MULTIPLE = 16
_INVARIANT_ROUTER_BELOW = 256


def exact_problems(config: Config, model: Model | None) -> Iterator[Problem]:
    if not config.policy.generation.exact:
        return
    off = {EXACT: False}
    if operations := _of_machine(config) or (_of_model(model) if model else []):  # then no other setting would help
        yield Problem(EXACT, f"Refused: {operations[0]}.", "Turn it off.", fixes=(off,))
        return
    for key, operation, value in (*_of_settings(config), *(_of_sampling(config.policy, model) if model else ())):
        remedy = f"Remove {key}" if value in (None, ...) else f"Set {key} to {str(value).lower()}"
        cause = f"Refused in exact mode: {operation}."
        yield Problem(key, cause, f"{remedy}, or turn off {EXACT}.", (EXACT,), ({key: value}, off))


def _of_machine(config: Config) -> list[str]:
    if config.cluster.gpus_per_node and config.policy.generation.engine.batch_invariant:
        return []
    return ["the matrix products are exact only with vLLM's batch-invariant kernels, which need vLLM and a GPU"]


def _of_model(model: Model) -> list[str]:
    shape, experts = model.architecture, model.architecture.experts
    recurrent = shape.linear_attention
    of_family = {
        "sparse attention's indexer and its kernel are not batch-invariant in vLLM": shape.indexer,
        "in latent attention, vLLM's prefill and its decoding multiply the matrices in different orders": (
            isinstance(shape.attention, LatentAttention)
        ),
        f"in {recurrent and recurrent.name}, vLLM's prefill sums by chunks and its decoding token by token": recurrent,
        "attention sinks and the clamped SwiGLU have no exact layer": experts and experts.clamped,
        "the norms after each block have no exact layer": shape.norms != "input",
        "linearly scaled RoPE has no exact layer": isinstance(shape.rope.scaling, LinearScaling),
        f"the operations of vLLM's {model.hf_config['architectures'][0]} have no exact layers": (
            model.family or model.hf_config.get("model_type") not in _FAMILIES
        ),
    }
    of_sizes = {
        f"the order of the sampler's log-softmax depends on the batch unless {VOCABULARY_MULTIPLE} divides "
        f"the vocabulary, which has {shape.vocab_size} tokens": shape.vocab_size % VOCABULARY_MULTIPLE,
        f"the weights of vLLM's sigmoid router depend on the batch from {_INVARIANT_ROUTER_BELOW} experts on": (
            experts and not experts.softmax and experts.groups == 1 and experts.count >= _INVARIANT_ROUTER_BELOW
        ),
        "a sigmoid router without norm_topk_prob, or with over 32 groups or experts a token, has no exact layer": (
            experts and not experts.softmax and not (experts.normalize and max(experts.groups, experts.per_token) <= 32)
        ),
    }
    return [cause for cause, applies in (of_family if any(of_family.values()) else of_sizes).items() if applies]


def _of_settings(config: Config) -> Iterator[tuple[str, str, object]]:
    """Each key that stands in the way, the operation, and the value that would do. `...` removes the key."""
    policy, generation = config.policy, config.policy.generation
    partial_sums = "rounds partial sums of a matrix product"
    needs: dict[str, tuple[str, object]] = {
        "policy.precision": ("the layers are exact only in bfloat16", "bfloat16"),
        f"{_VLLM}.precision": ("the engine's matrix products must be in bfloat16, as the trainer's are", "bfloat16"),
        f"{_VLLM}.kv_cache_dtype": ("an FP8 cache rounds attention's keys and values", "auto"),
        f"{_VLLM}.tensor_parallel_size": (f"tensor parallelism {partial_sums}", 1),
        f"{_VLLM}.expert_parallel_size": ("vLLM's expert parallelism rounds partial sums of the experts' outputs", 1),
        f"{_MEGATRON}.tensor_model_parallel_size": (f"tensor parallelism {partial_sums}", 1),
        f"{_MEGATRON}.expert_tensor_parallel_size": (f"tensor parallelism {partial_sums}", 1),
        f"{_MEGATRON}.peft.enabled": ("the products of vLLM's LoRA kernels have no exact layer", False),
        f"{_MEGATRON}.fp8_cfg.enabled": ("FP8 products have no exact layer", False),
        "policy.router_replay.enabled": ("routing has nothing to replay, since both sides choose alike", False),
        f"{_GENERATION}.guard.max_logprob_error": ("the guard allows no difference at all", None),
        f"{_GENERATION}.guard.max_probe_error": ("the guard allows no difference at all", None),
    }
    if policy.precision != "bfloat16" and policy.engine_precision == policy.precision:  # it only follows
        del needs[f"{_VLLM}.precision"]
    yield from ((key, *need) for key, need in needs.items() if config.at(key) not in (need[1], None))
    if config.asynchrony.max_age:
        key, value = ("grpo.async_grpo.enabled", False) if config.at("grpo.async_grpo.enabled") else ("async_rl", None)
        yield key, "stale rollouts were sampled with other weights than the trainer has", value
    if generation.speculation:
        operation = "speculative decoding takes its log-probabilities from the rejection sampler"
        yield f"{_GENERATION}.vllm_kwargs.speculative_config", operation, ...
    chosen = [
        f"{_GENERATION}.vllm_kwargs.{name}" for name in _KERNEL_CHOICES.split() if name in generation.engine_kwargs
    ]
    chosen += [f"{_VLLM}.env_vars.{name}" for name in EXACT_VARIABLES if name in (generation.vllm_cfg.env_vars or {})]
    yield from ((key, "it changes which kernels vLLM runs, and the trainer must run the same", ...) for key in chosen)


def _of_sampling(policy: PolicyConfig, model: Model) -> Iterator[tuple[str, str, object]]:
    generation, replay, vocabulary = policy.generation, policy.sampling_replay, model.architecture.vocab_size
    if generation.top_p == 1 and generation.top_k is None:
        return
    operation = "vLLM's cut for top-k and top-p depends on the batch, so the trainer needs every set that it kept"
    largest = min(
        2 * (generation.top_k or vocabulary), vocabulary
    )  # top-k also keeps the tokens that tie with its last
    if not replay.enabled:
        yield "policy.sampling_replay.enabled", operation, True
    elif replay.max_kept_tokens < largest:
        alone = "" if generation.top_k else ", and without a top_k a set may have every token"
        yield "policy.sampling_replay.max_kept_tokens", operation + alone, largest
