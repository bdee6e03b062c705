"""Scores as a terminal shows them."""

from collections.abc import Iterable, Sequence

from nemo_rl.config.secrets import concealed
from nemo_rl.environments.environment import Environment
from nemo_rl.environments.score import Score

TOTAL = "(reward)"  # no entry of `rewards` can have such a name
SOLVED = "(solved)"
_LONGEST_EXCERPT = 100
FAILED = "(failed)"


def values_of(score: Score) -> dict[str, float]:
    """The named rewards, whether it is solved if the recipe says, and the reward that is trained on."""
    solved = {} if score.solved is None else {SOLVED: float(score.solved)}
    return (
        score.components
        | solved
        | ({FAILED: 1} if score.failures else {})
        | ({} if score.reward is None else {TOTAL: score.reward})
    )


def names_in(environment: Environment, values: Iterable[dict[str, float]]) -> list[str]:
    """In the recipe's order, with each reward's parts after it."""
    declared = [reward.name for reward in environment.rewards if reward.name]
    found = dict.fromkeys([*declared, *(name for own in values for name in own), TOTAL])

    def position(name: str) -> tuple[bool, bool, int]:
        owner = name.partition("/")[0]
        return name == TOTAL, name == SOLVED, declared.index(owner) if owner in declared else len(declared)

    return sorted(found, key=position)


def weight_of(environment: Environment, name: str) -> str:
    return next((f"{reward.config.weight:g}" for reward in environment.rewards if reward.name == name), "")


def number(value: float | None) -> str:
    return "-" if value is None else f"{value + 0.0:.4g}"


def mean(environment: Environment, name: str, values: Sequence[dict[str, float]]) -> str:
    """As in the metrics, a response without the name counts as 0, unless its reward did not apply to it."""
    found = [own[name] for own in values if name in own]
    optional = {reward.name for reward in environment.rewards if reward.signature != "attempt"}
    is_optional = name not in (TOTAL, SOLVED) and not optional.isdisjoint({"", name.partition("/")[0]})
    counted = [own for own in values if name in own or FAILED in own] if is_optional and name != FAILED else values
    return number(sum(found) / len(counted) if found else None)


def excerpt(text: str) -> str:
    """The end of a long text, where the answer is. Secrets are concealed first, as half of one would not be found."""
    text = concealed(text)
    return repr(text) if len(text) <= _LONGEST_EXCERPT else f"...{text[-_LONGEST_EXCERPT:]!r}"
