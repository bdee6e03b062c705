"""How many tokens an episode and a micro-batch may have. An agent's episode is a tree, which may exceed a context."""

import math

from nemo_rl.config import Config
from nemo_rl.planning.plan import Plan

_CONTEXTS_IN_AN_EPISODE = 32


def episode_limit(config: Config, env_name: str) -> int:
    """An agent's call is refused if its tree would then hold this many tokens."""
    return config.env[env_name].max_episode_tokens or _CONTEXTS_IN_AN_EPISODE * config.policy.max_total_sequence_length


def largest_tree(config: Config, env_name: str) -> int:
    contexts = config.env[env_name].max_calls * config.policy.max_total_sequence_length
    return min(episode_limit(config, env_name), contexts)


def largest_episode(config: Config) -> int:
    """In any environment."""
    return max([config.policy.max_total_sequence_length, *(largest_tree(config, name) for name in config.agents)])


def most_generated(config: Config) -> int:
    """The most tokens that the policy samples in one episode."""
    return min(config.policy.generation.max_new_tokens * config.max_turns, largest_episode(config))


def episodes_held(config: Config) -> int:
    """The most that the driver has at once."""
    online = config.online
    return online.prompts_per_round * online.num_generations_per_prompt * (1 + config.asynchrony.max_age)


def micro_batch_tokens(config: Config, plan: Plan, training: bool) -> tuple[int, int]:
    """The tokens in a full micro-batch, and the micro-batches that one data-parallel rank runs for an update."""
    policy, length = config.policy, config.policy.max_total_sequence_length
    if config.offline:
        in_a_pass = config.offline.val_global_batch_size
        length *= 1 + (config.row_kind == "pairs")  # a pair stays in one micro-batch
        largest = length
    else:
        in_a_pass = config.online.num_prompts_per_step * config.online.num_generations_per_prompt
        largest = largest_episode(config)
    samples = math.ceil((policy.train_global_batch_size if training else in_a_pass) / plan.policy.data)
    if by_tokens := policy.batching_by_tokens:
        tokens = max(length, by_tokens.train_mb_tokens if training else by_tokens.logprob_mb_tokens)
    else:
        tokens = length * (policy.train_micro_batch_size if training else policy.logprob_batch_size)
    sequences = samples * math.ceil(largest / length)  # a large tree is split
    return min(tokens, samples * largest), math.ceil(sequences / (tokens // length))
