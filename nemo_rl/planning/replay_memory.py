"""The host memory of the sampler's choices, which travel with each episode so that the trainer can replay them."""

import math

from nemo_rl.config import Config
from nemo_rl.models.architecture import Architecture
from nemo_rl.planning.engine_memory import EngineMemory
from nemo_rl.planning.episodes import episodes_held, largest_episode, most_generated
from nemo_rl.planning.plan import Plan, policy_ranks_per_node
from nemo_rl.planning.vllm_limits import captured_bytes

REPLAYED = "choices to replay"


def replay_bytes(config: Config, model: Architecture, tokens: int) -> dict[str, int]:
    """The most that an episode of so many tokens carries, by kind."""
    policy, length = config.policy, config.policy.max_total_sequence_length
    routes = math.prod(model.route_shape or [0]) * (2 if model.experts and model.experts.count > 256 else 1)
    kept = min(policy.generation.top_k or model.vocab_size, policy.sampling_replay.max_kept_tokens)
    selections = 0
    if (indexer := model.indexer) and length > indexer.top_k:
        # A token has a bit for each position up to its own. A tree's further tokens may all lie at its greatest depth.
        path = max(indexer.top_k, min(tokens, length))
        each = _bitmaps(path) - _bitmaps(indexer.top_k) + max(0, tokens - length) * math.ceil(length / 8)
        selections = each * sum(layer < model.num_layers for layer in indexer.layers)
    sizes = {
        "routed_experts": tokens * routes,
        "selections": selections,
        "kept_sets": min(tokens, most_generated(config)) * 4 * (1 + kept),
    }
    return {kind: sizes[kind] for kind in policy.replay_kinds}


def replay_bytes_on_a_node(config: Config, plan: Plan, engine: EngineMemory) -> float:
    """The driver has every episode. A step's are also in Ray's object store, and in the ranks that train on them."""
    if config.offline:
        return 0
    each = sum(replay_bytes(config, plan.model.architecture, largest_episode(config)).values())
    in_a_step = config.online.num_prompts_per_step * config.online.num_generations_per_prompt
    on_ranks = policy_ranks_per_node(config, plan) * math.ceil(in_a_step / plan.policy.data)
    engines = math.ceil(config.cluster.ranks_per_node / plan.engines.engine_ranks)
    cached = engines * engine.cache_tokens * captured_bytes(config, plan.model.architecture)  # beside vLLM's KV cache
    return each * (episodes_held(config) + in_a_step + on_ranks) + cached


def _bitmaps(tokens: int) -> int:
    """The bytes for one indexer at the first positions, each of which takes `position // 8 + 1`."""
    whole, rest = divmod(tokens, 8)
    return (whole + 1) * (4 * whole + rest)
