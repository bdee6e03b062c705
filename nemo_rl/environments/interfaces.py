"""NeMo-RL's batched environments, under the names that they import."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nemo_rl.environments.attempt import Attempt, Reply


class EnvironmentReturn(NamedTuple):
    """Each field has an entry for each episode."""

    observations: Any
    metadata: Any
    next_stop_strings: Any
    rewards: Any
    terminateds: Any
    answers: Any = None


class EnvironmentInterface[Metadata]:
    """A base class is optional: any class with `step(message_logs, metadata)` will do."""


def step_batch(environment: Any, attempts: Sequence[Attempt]) -> list[Reply]:
    logs = [[*a.messages, *a.history, {"role": "assistant", "content": a.response}] for a in attempts]
    metadata = [a.state if a.history else {"ground_truth": a.gold} | a.row for a in attempts]
    result = EnvironmentReturn(*environment.step(logs, metadata))
    return [
        Reply([] if ended else [observation], reward, state, stop_strings)
        for _, observation, state, stop_strings, reward, ended in zip(attempts, *result[:5], strict=True)
    ]
