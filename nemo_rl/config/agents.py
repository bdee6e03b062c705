"""Which data sets an agent gets, and the keys that do not go with one."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.agent import AGENT, AgentKeys
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.tree import Tree, merged, walk


def choose_agent(tree: Tree) -> None:
    """Gives every data set to `env.agent`, unless an `env_name` names it, or is written beside or after it."""
    values = dict(walk(tree.values))
    keys = [key for key in (f"env.{AGENT}.function", f"env.{AGENT}.command") if values.get(key) not in (None, "None")]
    names = [key for key in values if key.startswith("data.") and key.endswith(".env_name")]
    layer = tree.last_layer(*keys)
    if layer <= tree.last_layer(*names) or any(values[key] == AGENT for key in names):
        return
    tree.remove(names)
    if isinstance(values.get("data", {}), dict) and isinstance(values.get("data.default") or {}, dict):
        tree.values = merged(tree.values, {"data": {"default": {"env_name": AGENT}}})
        tree.origins["data.default.env_name"] = replace(tree.origins[keys[0]], text=AGENT, layer=layer)


def agent_conflicts(key: str, env: EnvConfig) -> Iterator[Problem]:
    function, command = f"{key}.function", f"{key}.command"
    if not env.has_agent:
        for name, field in AgentKeys.model_fields.items():
            if getattr(env, name) != field.default:
                remedy = f"Set {function} or {command}, or remove this."
                yield Problem(f"{key}.{name}", "It is for an agent, and there is none.", remedy, (function, command))
        return
    agent = function if env.function else command
    if env.function and env.command:
        yield Problem(command, f"{function} names the agent too.", "Set one of the two to null.", (function,))
    for name in ("step", "tools", "episode_runner"):
        if getattr(env, name):
            cause = f"{agent} runs the episodes, with its own turns and tools."
            yield Problem(f"{key}.{name}", cause, "Remove one of the two.", (agent,))
    if env.command and env.options and not (env.reward or env.rewards or env.model_name):
        yield Problem(f"{key}.options", "A command takes none.", f"Add them to {command} as arguments.", (command,))
