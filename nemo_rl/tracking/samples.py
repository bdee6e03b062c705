"""The stored format of logged samples, and which files hold a run's."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from nemo_rl.tracking.identity import Identity
from nemo_rl.tracking.metrics import read_metrics_lines
from nemo_rl.tracking.stored import read_lines

FORMAT_VERSION = 2
FIRST_LAUNCH = "first_launch.txt"  # in a launch's folder: the name of its run's first launch
RESPONSES = "responses.jsonl"  # the samples of an eval
Kind = Literal["train", "val"]
_MARKS: dict[Kind, str] = {"train": "train/reward", "val": "validation/avg_length"}  # a step with it has samples


class LoggedSample(BaseModel):
    """A line of train_data_stepN.jsonl, val_data_stepN.jsonl or responses.jsonl. Version 1 ends with `components`."""

    group: int
    prompt: str  # the last message of the prompt
    response: str
    finish_reason: str
    reward: float | None  # before scaling and shaping; None if it failed
    components: dict[str, float | None] = {}  # the named rewards, unweighted
    dataset: str | None = None
    row: str | None = None  # the file and line
    environment: str | None = None
    gold: str | None = None
    advantage: float | None = None  # None: it was not in the loss
    passed_over: bool | None = None  # by dynamic sampling
    length: int | None = None  # the tokens that the policy generated
    solved: bool | None = None  # None: the rewards do not say
    error: str | None = None  # why the reward failed
    messages: list[dict[str, Any]] | None = None  # of an episode of several turns, after the prompt
    extras: dict[str, str] | None = None  # the texts that its rewards logged
    format_version: int = FORMAT_VERSION


def write_samples(path: Path, samples: Iterable[LoggedSample]) -> None:
    to_json = LoggedSample.__pydantic_serializer__.to_json  # model_dump_json would decode the bytes
    with path.open("wb", buffering=1 << 20) as file:
        for sample in samples:
            file.write(to_json(sample, ensure_ascii=True, fallback=str))  # a message may hold any object
            file.write(b"\n")


def read_samples(path: Path) -> Iterator[LoggedSample]:
    """Reads a file of any version, one line at a time."""
    return read_lines(LoggedSample, path, FORMAT_VERSION, "Remove that line, or leave this run out.")


def sample_files(log_dir: Path, kind: Kind) -> dict[int, Path]:
    """The files of the steps in metrics.jsonl, by step and in order. A step that a resume repeated has its last."""
    steps = {line.step for line in read_metrics_lines(log_dir) if _MARKS[kind] in (line.model_extra or {})}
    launches = launches_by_precedence(log_dir)
    files = {path.name: path for launch in launches for path in launch.glob(f"{kind}_data_step*.jsonl")}
    return {step: files[name] for step in sorted(steps) if (name := file_name(kind, step)) in files}


def file_name(kind: Kind, step: int) -> str:
    return f"{kind}_data_step{step}.jsonl"


def launch_folders(log_dir: Path) -> list[Path]:
    """The folders of a run's launches, oldest first."""
    return sorted(log_dir.glob("exp_[0-9]*"), key=lambda path: (len(path.name), path.name))


def launches_by_precedence(log_dir: Path) -> list[Path]:
    """Other runs may have used the folder too, so this run's launches come last, and their files win."""
    identity = Identity.read(log_dir)
    return sorted(launch_folders(log_dir), key=lambda launch: bool(identity and _is_of_run(launch, identity)))


def _is_of_run(launch: Path, identity: Identity) -> bool:
    if (launch / FIRST_LAUNCH).exists():  # releases that wrote version 1 did not write it
        return (launch / FIRST_LAUNCH).read_text() == identity.first_launch
    return (len(launch.name), launch.name) >= (len(identity.first_launch), identity.first_launch)
