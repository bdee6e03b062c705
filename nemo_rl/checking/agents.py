"""How large an agent's trees may grow. A GPU holds one micro-batch of a tree, and the driver all of it."""

import math
from collections.abc import Iterator

from nemo_rl.agents.tokens.settings import SessionSettings
from nemo_rl.checking.resources import decimal_size
from nemo_rl.config import Config
from nemo_rl.models.architecture import Architecture
from nemo_rl.records.sampling import Sampling

_BYTES_A_TOKEN = 13  # its id, its place in the loss mask, its log-probability and its version


def agent_summaries(config: Config, model: Architecture) -> Iterator[str]:
    policy, online = config.policy, config.online
    length = policy.max_total_sequence_length
    part = max(length, policy.batching_by_tokens.train_mb_tokens if policy.batching_by_tokens else 0)
    episodes = online.prompts_per_round * online.num_generations_per_prompt * (1 + config.asynchrony.max_age)
    routes = math.prod(model.route_shape or [0]) * (2 if model.experts and model.experts.count > 256 else 1)
    each = _BYTES_A_TOKEN + routes * policy.router_replay.enabled
    for name, env in config.agents.items():
        tokens = min(SessionSettings.of(config, name, Sampling(), 0).max_episode_tokens, env.max_calls * length)
        yield (
            f"env.{name}: trees of up to {env.max_calls:,} calls and {tokens:,} tokens, trained in parts of {part:,}; "
            f"{episodes:,} such trees take {decimal_size(episodes * tokens * each)} in the driver"
        )
