"""A step's mismatch by cause: its stored format, and how `nemo-rl diagnose` shows it."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, PositiveInt

from nemo_rl.files import write_whole
from nemo_rl.tracking.metrics import Metrics, read_metrics_lines, under
from nemo_rl.tracking.samples import launch_folders, launches_by_precedence
from nemo_rl.tracking.stored import parse_line
from nemo_rl.tracking.terminal import printable

FORMAT_VERSION = 1
NEGLIGIBLE = 1e-4  # a mean error
Cause = Literal["staleness", "routing", "indexer", "quantisation", "rest"]
_TOTAL = "mismatch/total"
_NOTE_INDENT, _WIDTH = 6, 116


class MismatchPart(BaseModel, allow_inf_nan=False):
    cause: Cause
    error: float | None  # what it adds to the mean error; None if it was not measured, and so is in the rest
    note: str  # why it is 0, how to measure it, or how to remove it
    standard_error: float | None = None
    override: str | None = None  # what removes it on a command line
    alone: float | None = None  # what its remedy takes off the error, with all else as the run has it


class Breakdown(BaseModel, allow_inf_nan=False):
    """The stored format of mismatch_stepN.json. The parts are in the order of their removal, and add up to `error`."""

    step: int
    responses: PositiveInt
    tokens: PositiveInt
    error: float  # the mean absolute difference in log-probability, as the loss saw it
    parts: list[MismatchPart]
    format_version: int = FORMAT_VERSION

    @classmethod
    def parse(cls, text: bytes, where: str) -> "Breakdown":
        return parse_line(cls, text, where, FORMAT_VERSION, "Copy it again, or remove it.")

    def save(self, launch: Path) -> None:
        write_whole(launch / f"mismatch_step{self.step}.json", self.model_dump_json().encode(), durable=False)

    def metrics(self) -> Metrics:
        measured: Metrics = {part.cause: part.error for part in self.parts if part.error is not None}
        return {_TOTAL: self.error} | under("mismatch", measured)


def read_breakdowns(folder: Path) -> dict[int, Breakdown]:
    """Those of a run or of one launch, by step and in order. A step that a resume repeated has its last."""
    if launches := launch_folders(folder):
        files = {step: path for launch in launches_by_precedence(folder) for step, path in _files(launch).items()}
        logged = {line.step for line in read_metrics_lines(folder) if _TOTAL in (line.model_extra or {})}
        # A step that the guard stopped has no metrics.
        files = {step: path for step, path in files.items() if step in logged or path.parent == launches[-1]}
    else:
        files = _files(folder)
    return {step: Breakdown.parse(files[step].read_bytes(), str(files[step])) for step in sorted(files)}


def _files(launch: Path) -> dict[int, Path]:
    names = (re.fullmatch(r"mismatch_step(\d+)\.json", path.name) for path in launch.glob("mismatch_step*.json"))
    return {int(name[1]): launch / name[0] for name in names if name}


def breakdown_lines(breakdown: Breakdown) -> Iterator[str]:
    yield (
        f"At step {breakdown.step}, the sampler's and the trainer's log-probabilities differ by {breakdown.error:.3g} "
        f"on average ({breakdown.tokens:,} tokens of {breakdown.responses} responses)."
    )
    yield "Each cause's part is what removing it takes off that, once the causes above it are gone."
    yield ""
    yield f"{'Cause':<16}{'part':>14}{'standard error':>18}{'share':>10}{'gain alone':>14}"
    for part in breakdown.parts:
        has_share = part.error is not None and breakdown.error >= NEGLIGIBLE
        share = f"{round(100 * (part.error or 0) / breakdown.error)}%" if has_share else ""
        size, spread, alone = _cell(part.error, "not measured"), _cell(part.standard_error), _cell(part.alone)
        yield f"  {part.cause:<14}{size:>14}{spread:>18}{share:>10}{alone:>14}".rstrip()
        lines = textwrap.wrap(printable(part.note), _WIDTH - _NOTE_INDENT, break_long_words=False)
        yield from (" " * _NOTE_INDENT + line for line in lines)


def history_lines(breakdowns: Sequence[Breakdown]) -> Iterator[str]:
    yield f"{'Step':<10}{'total':>14}" + "".join(f"{cause:>14}" for cause in get_args(Cause))
    for own in breakdowns:
        cells = [own.error, *map({part.cause: part.error for part in own.parts}.get, get_args(Cause))]
        yield f"  {own.step:<8}" + "".join(f"{_cell(value, '-'):>14}" for value in cells)


def _cell(value: float | None, missing: str = "") -> str:
    return missing if value is None else f"{value:.3g}"
