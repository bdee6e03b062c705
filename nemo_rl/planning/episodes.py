"""How many tokens an episode may have. An agent's is a tree, whose branches together may be longer than any context."""

from nemo_rl.config import Config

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
