"""The files of samples that a user means by a path."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast, get_args

from nemo_rl.errors import UserError, first_of
from nemo_rl.tracking.samples import RESPONSES, Kind, sample_files

_REMEDY = "Name a run's logger.log_dir, an exp_NNN or eval_NNN folder in it, or a file of samples."
_START = 4096  # bytes, in which a sample has its first keys


class SampleFile(NamedTuple):
    path: Path
    kind: Kind
    step: int | None = None  # an eval has none
    model: str | None = None  # in an eval of several

    def __str__(self) -> str:
        return f"{self.kind} step {self.step}" if self.step is not None else self.model or self.path.name


def find_files(path: Path) -> list[SampleFile]:
    """The samples of a log folder, a launch's folder, an eval's folder or one file, in the order of their steps."""
    if not path.exists():
        raise UserError(f"{path} does not exist.\n  {_REMEDY}")
    if not path.is_dir():
        with path.open("rb") as file:
            if not re.match(rb'(\xef\xbb\xbf)?\s*\{.*"(group|prompt|response)"', file.read(_START)):
                raise UserError(f"{path} is not a file of samples.\n  {_REMEDY}")
        return [_by_name(path)]
    if (path / "metrics.jsonl").exists():
        files = [
            SampleFile(own, kind, step) for kind in get_args(Kind) for step, own in sample_files(path, kind).items()
        ]
    else:
        files = list(map(_by_name, [*path.glob("*_data_step*.jsonl"), *path.glob(RESPONSES)]))
        models = sorted(file.parent.name for file in path.glob(f"*/{RESPONSES}"))
        files += [SampleFile(path / model / RESPONSES, "val", None, model) for model in models]
    if not files:
        runs = sorted(str(file.parent) for file in path.glob("*/metrics.jsonl"))
        raise UserError(
            f"{path} holds no samples.\n  {f'Name one of its runs: {first_of(runs, 8)}.' if runs else _REMEDY}"
        )
    return sorted(files, key=lambda file: (file.step or 0, file.kind))


def select_files(files: Sequence[SampleFile], kind: Kind | None, steps: str | None) -> list[SampleFile]:
    """`steps` is as the user wrote it: 40, 10-20, 10-, -20 or last."""
    files = [file for file in files if kind in (None, file.kind)]
    if not files:
        raise UserError(f"There are no {kind} samples here.\n  Leave out --{kind}.")
    if steps is None:
        return files
    known = [file.step for file in files if file.step is not None]
    if not known:
        raise UserError(f"--step {steps}: an eval has no steps.\n  For one model, name its folder in the eval's.")
    found = re.fullmatch(r"(\d{0,18})(-?)(\d{0,18})", str(max(known)) if steps == "last" else steps)
    if not found or not (found[1] or found[3]):
        raise UserError(f"--step {steps}: this is no step.\n  Write 40, 10-20, 10-, -20 or last.")
    first = int(found[1] or 0)
    last = int(found[3] or max(known)) if found[2] else first
    if not (chosen := [file for file in files if file.step is not None and first <= file.step <= last]):
        near = ", ".join(map(str, sorted(sorted(set(known), key=lambda step: abs(step - first))[:5])))
        raise UserError(f"--step {steps}: there are no such samples.\n  The nearest steps that have some are {near}.")
    return chosen


def _by_name(path: Path) -> SampleFile:
    found = re.fullmatch(r"(train|val)_data_step(\d+)\.jsonl", path.name)
    return SampleFile(path, cast(Kind, found[1]), int(found[2])) if found else SampleFile(path, "val")
