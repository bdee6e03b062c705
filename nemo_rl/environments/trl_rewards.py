"""Calling a reward with TRL's signature: once for a group, with a list for each argument."""

import re
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from nemo_rl.environments.calls import FunctionCall
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.rewards import EndedEpisode, Reward
from nemo_rl.environments.values import RewardValue, as_logged, is_number

if TYPE_CHECKING:  # a worker imports this file, and the readers of data are slow to import
    from nemo_rl.data.dataset import Example

_NO_COLUMNS = ("prompt", "completion", "completion_ids")  # TRL leaves these out too
_GOLD_NAMES = ("solution", "ground_truth")
_MISSING = re.compile(r"missing \d+ required .*?'(\w+)'")


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that has a meaning here."""

    global_step: int
    max_steps: int


class _Results:
    """What one call logs and returns."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._metrics: dict[str, list[float]] = {}
        self._columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(name, []).extend([float(value)] if is_number(value) else [])

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns.setdefault(column, []).extend(values)

    def read(self, result: Any) -> list[RewardValue]:
        is_a_list = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
        if not is_a_list or len(numbers := list(result)) != self._count:
            raise TypeError(f"the reward returned {result!r:.80}, not a list of {self._count} numbers")
        for name, values in self._columns.items():
            if len(values) != self._count:
                raise ValueError(f"log_extra got {len(values)} values of {name} for {self._count} completions")
        metrics = {name: fmean(values) for name, values in self._metrics.items() if values}
        logged = [{name: values[index] for name, values in self._columns.items()} for index in range(self._count)]
        return [RewardValue(_number(n), {}, as_logged(metrics | own)) for n, own in zip(numbers, logged, strict=True)]


def _number(value: Any) -> float | None:
    if value is not None and not is_number(value):
        raise TypeError(f"the reward's list holds {value!r:.80}, not a finite number or None")
    return None if value is None else float(value)


class _GroupCall(FunctionCall):
    """`arguments` holds the size of the group, the logging functions that the reward takes, and the row's columns."""

    def _outcome_of(self, error: BaseException) -> Any:
        """The two usual misfits of a function and a data set get a remedy."""
        failure = CallFailed.of(error)
        remedy = None
        if isinstance(error, TypeError) and str(error).startswith("string indices"):
            remedy = "The completions are text here. For messages, give its entry in rewards `conversational: true`."
        elif isinstance(error, TypeError) and (missing := _MISSING.search(str(error))) and not failure.traceback:
            remedy = f"The row has no column {missing[1]}. Its columns are: {', '.join(self.arguments[2])}."
        if remedy:
            failure.summary += f". {remedy}"
            failure.traceback += f"\n{remedy}" * bool(failure.traceback)
        return failure

    def with_own_copies(self) -> FunctionCall:
        count, loggers, _ = self.arguments
        results = _Results(count)
        options = deepcopy(self.options)
        if "completion_ids" in options:  # arrays cross to a worker far faster than lists
            options["completion_ids"] = [tokens.tolist() for tokens in options["completion_ids"]]
        functions = {"log_metric": results.log_metric, "log_extra": results.log_extra}
        return FunctionCall(self.path, (), options | {name: functions[name] for name in loggers}, results.read)


def trl_call(reward: Reward, example: "Example", responses: Sequence[EndedEpisode], max_steps: int) -> FunctionCall:
    """The call's result is a `RewardValue` for each response."""
    is_chat = example.is_chat if reward.config.conversational is None else reward.config.conversational
    columns: dict[str, Any] = {name: example.gold for name in _GOLD_NAMES if example.gold and name in reward.parameters}
    columns |= {name: value for name, value in example.row.items() if name not in _NO_COLUMNS}
    columns["prompts"] = example.messages if is_chat else example.messages[-1]["content"]
    arguments: dict[str, Any] = {name: [value] * len(responses) for name, value in columns.items()}
    arguments["completions"] = [response.messages if is_chat else response.text for response in responses]
    arguments["trainer_state"] = TrainerState(max(response.steps for response in responses), max_steps)
    if responses[0].tokens is not None:
        arguments["completion_ids"] = [response.tokens for response in responses]
    loggers = [name for name in ("log_metric", "log_extra") if reward.takes_any_keyword or name in reward.parameters]
    return _GroupCall(
        reward.config.function, (len(responses), loggers, list(example.row)), reward.accepted(arguments), list
    )
