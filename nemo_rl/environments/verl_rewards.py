"""Calling a reward with verl's signature."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nemo_rl.environments.calls import FunctionCall
from nemo_rl.environments.rewards import EndedEpisode, Reward
from nemo_rl.environments.values import RewardValue, as_logged, is_number

if TYPE_CHECKING:  # a worker imports this file, and the readers of data are slow to import
    from nemo_rl.data.dataset import Example


def verl_call(reward: Reward, example: "Example", response: EndedEpisode) -> FunctionCall:
    """A row that has verl's columns gives them as they are stored, so a ground truth may be a list or an object."""
    row = example.row
    stored = row.get("reward_model")
    extra_info = row.get("extra_info", row) or {}
    turns = len(response.attempt.history) + 2  # verl counts the prompt and the replies too
    arguments = {
        "data_source": row.get("data_source", example.dataset),
        "solution_str": response.text,
        "ground_truth": stored.get("ground_truth", example.gold) if isinstance(stored, dict) else example.gold,
        "extra_info": extra_info | {"num_turns": turns} if isinstance(extra_info, dict) else extra_info,
    }
    return FunctionCall(reward.config.function, (), reward.accepted(arguments), _as_value)


def _as_value(result: Any) -> RewardValue:
    others = dict(result) if isinstance(result, Mapping) else {"score": result}
    if not is_number(score := others.pop("score", None)):
        raise TypeError(f"the reward returned {result!r:.80}, not a finite number or a dict with one as its score")
    return RewardValue(float(score), {}, as_logged(others))
