"""How large an agent's trees may grow. A GPU holds one micro-batch of a tree, and the driver all of it."""

from collections.abc import Iterator

from nemo_rl.checking.resources import decimal_size
from nemo_rl.config import Config
from nemo_rl.planning.episodes import episodes_held, largest_tree, micro_batch_tokens
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.replay_memory import replay_bytes

_BYTES_A_TOKEN = 13  # its id, its place in the loss mask, its log-probability and its version


def agent_summaries(config: Config, plan: Plan) -> Iterator[str]:
    part, episodes = micro_batch_tokens(config, plan, training=True)[0], episodes_held(config)
    for name, env in config.agents.items():
        tokens = largest_tree(config, name)
        each = tokens * _BYTES_A_TOKEN + sum(replay_bytes(config, plan.model.architecture, tokens).values())
        yield (
            f"env.{name}: trees of up to {env.max_calls:,} calls and {tokens:,} tokens, in micro-batches of {part:,}; "
            f"{episodes:,} such trees take {decimal_size(episodes * each)} in the driver"
        )
