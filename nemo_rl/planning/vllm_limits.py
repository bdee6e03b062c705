"""How much vLLM is told to run at once, the memory that it works in, and the cache that a step can fill."""

import math
from dataclasses import dataclass

from nemo_rl.config import Config
from nemo_rl.models.architecture import Architecture, GroupedAttention
from nemo_rl.models.model import Model
from nemo_rl.planning.engines import engine_layout
from nemo_rl.planning.hardware import GIB, Gpu
from nemo_rl.planning.plan import devices_of
from nemo_rl.planning.vllm_arguments import given_limits

_FEWEST_SEQUENCES, _MOST_SEQUENCES, _BATCHED_TOKENS = 128, 1024, 8192  # validation may ask for more than a step does
_BLOCK_TOKENS, _STATES_A_SEQUENCE = 128, 4  # what vLLM may round a sequence up by; and its copies of a recurrent state
# Measured beside vLLM's tensors: its libraries' workspaces, its CUDA graphs, and its adapters' buffers.
_LIBRARIES, _GRAPHS, _ADAPTERS = 0.15 * GIB, 0.15 * GIB, 0.4 * GIB
# vLLM's own bounds: on the indexer's scores, on the cached tokens that it expands to heads, and on a prompt's logits.
_INDEX_SCORES, _EXPANDED_TOKENS, _SCORED_TOKENS = 0.5 * GIB, 65_536, 1024


@dataclass(frozen=True)
class VllmLimits:
    sequences: int
    batched_tokens: int
    cache_bytes: int | None  # None: vLLM fills its share of the GPU, and measures what is free to do so
    share_of_gpu: float


def vllm_limits(
    config: Config, model: Architecture, gpu: Gpu, per_token: float, taken: float
) -> tuple[VllmLimits, float]:
    """vLLM's limits, and the cache's size. A cache that no step can fill would only push the policy off the GPU."""
    generation, ranks_per_gpu = config.policy.generation, config.cluster.ranks_per_gpu
    sequences, tokens = _batch(config)
    vllm, given = generation.vllm_cfg, _given(config)
    # A draft has a layer's cache too, and the stages' layers may differ in number.
    uneven = 1 + (bool(generation.speculation) + vllm.pipeline_parallel_size) / model.num_layers
    each = uneven * per_token * (vllm.max_model_len + _BLOCK_TOKENS) + _STATES_A_SEQUENCE * _recurrent_state(model)
    room = max(0, vllm.gpu_memory_utilization * gpu.memory / ranks_per_gpu - taken)
    asked = given.get("kv_cache_memory_bytes")
    cache = asked or min(room, each * max(_in_flight(config), sequences))
    if not asked and (given.get("enable_extensible_kv_cache") or (cache == room and ranks_per_gpu == 1)):
        return VllmLimits(sequences, tokens, None, vllm.gpu_memory_utilization), room
    # Told a size, vLLM only asks that its share be free as it starts.
    return VllmLimits(sequences, tokens, max(1, int(cache)), min(1, (taken + cache) / gpu.memory)), cache


def vllm_workspace(config: Config, model: Model) -> float:
    """vLLM's working memory. The parts add up, since its allocator keeps what each has used."""
    vllm, shape, (sequences, tokens) = config.policy.generation.vllm_cfg, model.architecture, _batch(config)
    tensor, attention, indexer = vllm.tensor_parallel_size, shape.attention, shape.indexer
    values = tokens * ((2 + 2 * shape.streams) * shape.hidden_size + 3 * shape.mlp_size / tensor)
    if experts := shape.experts:  # data-parallel engines gather each other's tokens
        routed = tokens * experts.per_token * max(1, vllm.expert_parallel_size // tensor)
        values += routed * (shape.hidden_size + 2 * experts.size / (tensor if vllm.expert_parallel_size == 1 else 1))
    if isinstance(attention, GroupedAttention):
        values += attention.heads / tensor * tokens * 4 * attention.head_dim
    else:
        expanded = min(_EXPANDED_TOKENS, 8 * vllm.max_model_len, sequences * indexer.top_k if indexer else math.inf)
        width = 2 * (attention.nope_dim + attention.rope_dim) + attention.value_dim
        width += 3 * attention.key_value_width * bool(indexer)  # queries move to the latents
        values += attention.heads / tensor * (expanded * (attention.nope_dim + attention.value_dim) + tokens * width)
    scored = min(_SCORED_TOKENS, vllm.max_model_len) if indexer else 0  # of the refit's probe, where it is long
    logits = shape.vocab_size * (16 * sequences + 10 * scored)
    optional = _GRAPHS * (not vllm.enforce_eager) + _ADAPTERS * bool(model.lora) + _INDEX_SCORES * bool(indexer)
    selections = 3 * capture_buffer(config, shape)  # with the copies of two steps in flight
    return _LIBRARIES + optional + logits + selections + values * config.policy.engine_item_bytes


def captured_bytes(config: Config, model: Architecture) -> int:
    """vLLM's bytes for a token's selections under indexer replay: a bit for each indexer and each position."""
    generation, indexer, experts = config.policy.generation, model.indexer, model.experts
    if not (config.policy.indexer_replay.enabled and generation.engine.paged_cache and indexer and experts):
        return 0
    positions = generation.vllm_cfg.max_model_len + -generation.vllm_cfg.max_model_len % (64 * experts.per_token)
    return sum(layer < model.num_layers for layer in indexer.layers) * positions // 8


def capture_buffer(config: Config, model: Architecture) -> int:
    """The selections of one of vLLM's steps. The buffer stays on the GPU while the engine sleeps."""
    return _batch(config)[1] * captured_bytes(config, model)


def _batch(config: Config) -> tuple[int, int]:
    """The most sequences, and tokens, in one of vLLM's steps."""
    given = _given(config)
    most = min(_MOST_SEQUENCES, given.get("max_num_batched_tokens", _MOST_SEQUENCES))
    sequences = given.get("max_num_seqs", min(max(_in_flight(config), _FEWEST_SEQUENCES), most))
    whole_prompt = 0 if given.get("enable_chunked_prefill", True) else config.policy.generation.vllm_cfg.max_model_len
    return sequences, given.get("max_num_batched_tokens", max(_BATCHED_TOKENS, sequences, whole_prompt))


def _given(config: Config) -> dict[str, int]:
    kwargs = config.policy.generation.engine_kwargs
    return {name: value for name, value in kwargs.items() if isinstance(value, bool)} | given_limits(kwargs)


def _in_flight(config: Config) -> int:
    """The sequences that training asks of one engine at once. A group stays on one engine."""
    layout = engine_layout(config.policy.generation, devices_of(config)[1])
    groups = config.online.prompts_per_round * (config.asynchrony.max_age + 1)
    engines = max(1, layout.replicas * layout.data_parallel_size)
    return math.ceil(groups / engines) * config.online.num_generations_per_prompt


def _recurrent_state(model: Architecture) -> float:
    """The most bytes of linear attention's state for one sequence."""
    shape = model.linear_attention
    return 4 * len(shape.layers) * shape.value_heads * shape.key_dim * shape.value_dim if shape else 0
