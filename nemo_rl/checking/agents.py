"""How large an agent's trees may grow. A GPU holds one micro-batch of a tree, and the driver all of it."""

import math
from collections.abc import Iterator

from nemo_rl.checking.resources import decimal_size
from nemo_rl.config import Config
from nemo_rl.planning.episodes import largest_tree
from nemo_rl.planning.memory import micro_batch_tokens
from nemo_rl.planning.plan import Plan

_BYTES_A_TOKEN = 13  # its id, its place in the loss mask, its log-probability and its version


def agent_summaries(config: Config, plan: Plan) -> Iterator[str]:
    policy, online, model = config.policy, config.online, plan.model.architecture
    part = micro_batch_tokens(config, plan, training=True)[0]
    episodes = online.prompts_per_round * online.num_generations_per_prompt * (1 + config.asynchrony.max_age)
    routes = math.prod(model.route_shape or [0]) * (2 if model.experts and model.experts.count > 256 else 1)
    each = _BYTES_A_TOKEN + routes * policy.router_replay.enabled
    for name, env in config.agents.items():
        tokens = largest_tree(config, name)
        yield (
            f"env.{name}: trees of up to {env.max_calls:,} calls and {tokens:,} tokens, in micro-batches of {part:,}; "
            f"{episodes:,} such trees take {decimal_size(episodes * tokens * each)} in the driver"
        )
