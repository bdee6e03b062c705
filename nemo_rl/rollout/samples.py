"""Groups of trajectories become the samples that a log folder keeps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nemo_rl.config.secrets import concealer
from nemo_rl.records.trajectory import Trajectory
from nemo_rl.rollout.rollouts import Group, by_environment
from nemo_rl.rollout.scores import solved
from nemo_rl.tracking.samples import LoggedSample


def logged_samples(
    groups: Sequence[Group], advantages: Mapping[Trajectory, float] | None = None, passed_over: Sequence[Group] = ()
) -> Iterator[LoggedSample]:
    conceal = concealer()
    verdicts = _verdicts([*groups, *passed_over])
    advantages = advantages or {}
    for number, group in enumerate([*groups, *passed_over]):
        example = group.prompt.example
        shared: dict[str, Any] = {"prompt": conceal(example.messages[-1]["content"])}
        if example.env_name:  # a rollout dump keeps only a prompt's messages
            shared |= {"dataset": example.dataset, "row": _storable(example.place, conceal)}
            shared |= {"environment": example.env_name, "gold": _storable(example.gold, conceal)}
        for trajectory in group.trajectories:
            yield LoggedSample(
                group=trajectory.group,
                response=conceal(trajectory.text),
                finish_reason=trajectory.finish_reason,
                reward=trajectory.reward,
                components=trajectory.components,  # type: ignore[arg-type]  # the model copies it
                advantage=advantages.get(trajectory),
                passed_over=number >= len(groups),
                length=len(trajectory.logprobs),
                solved=verdicts.get(trajectory),
                error=_storable(trajectory.error, conceal),
                messages=[_with_storable_texts(message, conceal) for message in trajectory.messages] or None,
                extras=_with_storable_texts(trajectory.extras, conceal) if trajectory.extras else None,
                **shared,
            )


def _verdicts(groups: Sequence[Group]) -> dict[Trajectory, bool]:
    """Each environment is judged alone. A rollout dump has none, and so no rule for what is solved."""
    verdicts: dict[Trajectory, bool] = {}
    for own in (own for name, own in by_environment(groups).items() if name):
        for group, row in zip(own, solved(own) or (), strict=False):
            verdicts.update(zip(group.trajectories, row, strict=True))
    return verdicts


def _storable(text: str | None, conceal: Callable[[str], str]) -> str | None:
    """A file's name, or an error that quotes it, may have bytes that are not UTF-8."""
    return text and conceal(text).encode(errors="backslashreplace").decode()


def _with_storable_texts(value: Any, conceal: Callable[[str], str]) -> Any:
    """An agent's messages may have tool calls, whose arguments are nested."""
    if isinstance(value, Mapping):
        return {_with_storable_texts(name, conceal): _with_storable_texts(own, conceal) for name, own in value.items()}
    if isinstance(value, list):
        return [_with_storable_texts(own, conceal) for own in value]
    return _storable(value, conceal) if isinstance(value, str) else value
