"""Rules that involve several keys of an environment."""

from collections.abc import Iterator

from nemo_rl.config.agents import agent_conflicts
from nemo_rl.config.problems import Problem
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.env import NOISE, EnvConfig
from nemo_rl.config.schema.reward_model import REWARD_MODEL, RewardModelKeys
from nemo_rl.errors import closest, did_you_mean

_TURNS = "grpo.max_rollout_turns"


def env_conflicts(config: Config) -> Iterator[Problem]:
    for name, env in config.env.items():
        key = f"env.{name}"
        yield from agent_conflicts(key, env)
        yield from _scorers(key, env)
        yield from _reward_model(key, env)
        yield from _reward_names(key, env)
        yield from _solved_by(key, env)
        is_trained = name in config.training_environments and config.online.learns_from_rewards
        has_others = env.step or env.episode_runner or env.has_agent or env.reward_noise
        if is_trained and env.rewards and not (has_others or any(entry.weight for entry in env.rewards)):
            cause = "Every weight is 0, so there is nothing to learn from."
            yield Problem(f"{key}.rewards", cause, "Give one of the rewards a weight.")
        if env.tools and not (env.step or env.has_agent) and config.at(_TURNS) == 1:
            cause = "With one turn, the model would never see a tool's reply."
            yield Problem(_TURNS, cause, "Raise it.", (f"{key}.tools",), ({_TURNS: 4},))


def _scorers(key: str, env: EnvConfig) -> Iterator[Problem]:
    reward, options = f"{key}.reward", f"{key}.options"
    scorers = ("step", "rewards", "model_name", "reward", "function", "command")
    scorer = f"{key}.{next((name for name in scorers if getattr(env, name)), 'reward')}"
    if env.has_default_reward and key != "env.math":
        cause = "Refused: it has no reward, and NeMo-RL's environments other than math are not built in."
        remedy = f"Set {reward} to a function's import path, or {key}.model_name to a reward model."
        yield Problem(key, cause, remedy, tuple(f"{key}.{name}" for name in scorers if name != "reward"))
    elif env.has_default_reward and env.options:
        yield Problem(options, "The math reward takes none.", "Remove them.", (reward, f"{key}.rewards"))
    elif not env.has_default_reward and env.math_verify_impl != "hf_math_verify":
        listed = f"Remove it, and list nemo_rl.environments.math.{env.math_verify_impl} among the rewards."
        remedy = listed if env.rewards else "Remove one of the two."
        yield Problem(f"{key}.math_verify_impl", f"{scorer} replaces it.", remedy)
    if env.reward and env.rewards:
        remedy = "Set it to null. To keep its function, add that to the list."
        yield Problem(reward, f"{key}.rewards gives the rewards.", remedy, (f"{key}.rewards",), ({reward: None},))
    elif env.reward and env.step:
        remedy = f"Remove one of the two. To add a reward to the step's, list it in {key}.rewards."
        yield Problem(reward, f"{scorer} gives the rewards.", remedy, (scorer,))
    if env.options and env.rewards and not (env.step or env.function):
        cause = f"They are for {reward} or {key}.step, and each of {scorer} has its own."
        yield Problem(options, cause, "Move them into the entry that takes them.", (scorer,))


def _reward_model(key: str, env: EnvConfig) -> Iterator[Problem]:
    model_name = f"{key}.model_name"
    entries = {f"{key}.{name}": entry for name, entry in env.reward_entries().items() if entry.is_model}
    if not env.model_name:
        for name in entries:
            yield Problem(name, "The environment has no reward model.", f"Set {model_name}.", (model_name,))
        for name, field in RewardModelKeys.model_fields.items():
            if getattr(env, name) != field.default:
                cause = f"It describes a reward model, and {model_name} names none."
                yield Problem(f"{key}.{name}", cause, "Set that, or remove this.", (model_name,))
        return
    if not entries:
        cause = "The environment's other rewards replace the reward model."
        remedy = f"List all of them in {key}.rewards, with {{function: {REWARD_MODEL}}} for this one."
        yield Problem(model_name, cause, remedy, (f"{key}.reward", f"{key}.rewards", f"{key}.step"))
    for name, entry in entries.items():
        for option in ["options"] * bool(entry.options) + ["conversational"] * (entry.conversational is not None):
            yield Problem(f"{name.rpartition('.')[0]}.{option}", "A reward model does not take it.", "Remove it.")


def _reward_names(key: str, env: EnvConfig) -> Iterator[Problem]:
    names = [entry.label for entry in env.rewards]
    for index, name in enumerate(names):
        if name in (NOISE, *names[:index]):
            cause = "reward_noise is logged under that name." if name == NOISE else f"Two rewards are called {name}."
            involved = (f"{key}.rewards.{index}.function",)
            yield Problem(f"{key}.rewards.{index}.name", cause, "Give this one another name.", involved)


def _solved_by(key: str, env: EnvConfig) -> Iterator[Problem]:
    solved_by, involved = f"{key}.solved_by", (f"{key}.rewards", f"{key}.reward", f"{key}.step")
    if env.solved_by and env.has_default_reward and not env.episode_runner:
        yield Problem(solved_by, "The math reward is the only one, and has no name.", "Remove it.", involved)
    elif env.solved_by and env.model_name and not (env.rewards or env.episode_runner or env.has_agent):
        yield Problem(solved_by, "The reward model is the only reward, and has no name.", "Remove it.", involved)
    elif env.solved_by and env.reward_names and env.solved_by.partition("/")[0] not in env.reward_names:
        near = closest(env.solved_by, env.reward_names)
        remedy = did_you_mean(near, f"Use one of: {', '.join(env.reward_names)}.")
        fixes = tuple({solved_by: name} for name in near)
        yield Problem(solved_by, "No reward has this name.", remedy, involved, fixes)
