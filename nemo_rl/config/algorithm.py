"""Which algorithm a recipe chooses, and the keys that this algorithm does not read."""

from dataclasses import dataclass, field

from nemo_rl.config.overrides import LAYER
from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.algorithms import ALGORITHMS, CRITIC_KEYS, OFFLINE, ROLLOUT_KEYS
from nemo_rl.config.schema.keys import schema_keys
from nemo_rl.config.tree import Tree, walk


@dataclass
class Choice:
    algorithm: str
    problems: list[Problem] = field(default_factory=list)
    inert: dict[str, str] = field(default_factory=dict)  # the reason, by key


def choose_algorithm(tree: Tree) -> Choice:
    """Removes from `tree` the other algorithms' sections, and the keys that this one does not read."""
    written = [name for name in ALGORITHMS if tree.values.get(name) is not None]
    empty = [name for name in reversed(ALGORITHMS) if name in tree.values]
    # A command line that names another algorithm's key is a slip, and a later file means to replace its parent's.
    algorithm = max(written, key=lambda name: tree.last_layer(name) % LAYER, default=next(iter(empty), "grpo"))
    choice = Choice(algorithm)
    for other in (name for name in written if name != algorithm):
        choice.problems += _second_algorithm(tree, other, algorithm)
    tree.remove({name for name in ALGORITHMS if name != algorithm or name not in written})

    if algorithm in OFFLINE:
        names = [key for key, _ in walk(tree.values) if key.startswith("data.") and key.endswith(".env_name")]
        _note_unread(tree, choice, (*ROLLOUT_KEYS, *names), "rollouts", "generates nothing")
    tree.remove([name for name in CRITIC_KEYS if tree.values.get(name) is None])
    if algorithm != "ppo":
        _note_unread(tree, choice, CRITIC_KEYS, "PPO's critic", "has no critic")
    tree.remove(choice.inert)
    return choice


def _second_algorithm(tree: Tree, other: str, algorithm: str) -> list[Problem]:
    keys = [key for key, value in walk(tree.values[other], other) if not isinstance(value, dict)]
    if tree.last_layer(other) < LAYER or not keys:
        cause = f"The recipe has the section {algorithm} too, and a run has one algorithm."
        remedy = f"To train {algorithm} with this parent's other settings, write `{other}: null`."
        return [Problem(other, cause, remedy, fixes=({other: None},))]
    problems = []
    for key in keys:
        meant = algorithm + key.removeprefix(other).replace(f"async_{other}", f"async_{algorithm}")
        fixes = ({other: ..., meant: dict(walk(tree.values))[key]},) if meant in schema_keys() else ()
        remedy = f"Did you mean {meant}?" if fixes else "Remove it."
        problems.append(Problem(key, f"The recipe trains {algorithm}, and not {other}.", remedy, fixes=fixes))
    return problems


def _note_unread(tree: Tree, choice: Choice, sections: tuple[str, ...], use: str, reason: str) -> None:
    """A recipe may inherit another algorithm's keys. One that is written beside or after its own is a mistake."""
    since = min((origin.layer for key, origin in tree.history if key == choice.algorithm), default=0)
    values = dict(walk(tree.values))
    for section in filter(values.__contains__, sections):
        choice.inert[section] = f"{choice.algorithm} {reason}"
        for key, value in [(section, values[section]), *walk(values[section], section)]:
            if (
                tree.last_layer(key) >= since
                and not isinstance(value, dict | list)
                and value is not None
                and value is not False
            ):
                cause = f"It is for {use}, and has no effect in {choice.algorithm}."
                meant = f"{choice.algorithm}.{key.rpartition('.')[2]}"
                choice.problems.append(Problem(key, cause, f"Set {meant}." if meant in schema_keys() else "Remove it."))
