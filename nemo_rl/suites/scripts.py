"""A suite script, and what its CONFIG block asks of a cluster."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.errors import UserError
from nemo_rl.suites.files import read_text

MAX_BYTES = 256 << 10
_SECONDS = 60
_REQUIRED = ("NUM_NODES", "STEPS_PER_RUN", "MAX_STEPS", "NUM_RUNS", "NUM_MINUTES")
_NAMES = (*_REQUIRED, "GPUS_PER_NODE", "SEGMENT_SIZE", "JOB_REAPER_COMMENT")


@dataclass(frozen=True)
class Script:
    path: Path
    nodes: int
    gpus_per_node: int
    max_steps: int
    runs: int
    minutes: int  # of each run
    segment_size: int | None
    comment: str

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def gpu_hours(self) -> float:
        return self.runs * self.gpus * self.minutes / 60

    def require_runnable(self) -> None:
        if b"\r\n" in self.path.read_bytes():
            raise UserError(f"{self.path}: has Windows line ends, which bash cannot run.\n  Convert it with dos2unix.")


def read_script(path: Path) -> Script:
    lines = read_text(path, MAX_BYTES).split("\n")
    begin = _marker(path, lines, "BEGIN", after=0)
    end = _marker(path, lines, "END", after=begin)
    values = _evaluate(path, "\n" * begin + "\n".join(lines[begin:end]))

    def number(name: str, default: int | None = None, least: int = 1) -> int:
        text = values[name]
        if not text and default is not None:
            return default
        if not text:
            raise UserError(f"{path}:{begin}: the CONFIG block does not set {name}.\n  Add a line {name}=<number>.")
        if not re.fullmatch("0|[1-9][0-9]{0,8}", text) or int(text) < least:
            line = max((n for n in range(begin, end) if f"{name}=" in lines[n].partition("#")[0]), default=begin - 1)
            raise UserError(f"{path}:{line + 1}: {name} is {text[:40]!r}.\n  Give a whole number, {least} or more.")
        return int(text)

    nodes, steps_per_run, max_steps, runs, minutes = map(number, _REQUIRED)
    if runs * steps_per_run < max_steps:
        raise UserError(
            f"{path}:{begin}: {runs} runs of {steps_per_run} steps do not reach MAX_STEPS = {max_steps}.\n"
            "  Set NUM_RUNS=$(((MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN))."
        )
    gpus, segment = number("GPUS_PER_NODE", default=8, least=0), number("SEGMENT_SIZE", default=0)
    return Script(path, nodes, gpus, max_steps, runs, minutes, segment or None, values["JOB_REAPER_COMMENT"])


def _marker(path: Path, lines: list[str], word: str, after: int) -> int:
    """Its line number."""
    for number, line in enumerate(lines[after:], start=after + 1):
        if re.fullmatch(rf"\s*#\s*=+\s*{word}\s+CONFIG\s*=+\s*", line):
            return number
    raise UserError(f"{path}: has no line `# ===== {word} CONFIG =====`.\n  docs/suites.md shows a whole script.")


def _evaluate(path: Path, block: str) -> dict[str, str]:
    """By bash, so that the launcher and the script cannot read the block differently."""
    shown = " ".join(f'"${{{name}:-}}"' for name in _NAMES)
    program = f"{block}\nprintf '\\0%s' {shown}\n"
    environment = {name: value for name, value in os.environ.items() if name not in _NAMES}
    remedy = "Keep the CONFIG block to lines such as NUM_NODES=2, which need nothing from outside it."
    try:
        result = subprocess.run(
            ["bash", "-eu"], input=program.encode(), env=environment, capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{path}: its CONFIG block takes more than {_SECONDS} s.\n  {remedy}") from None
    _, *values = result.stdout.decode(errors="replace").split("\0")
    if result.returncode or result.stderr or len(values) != len(_NAMES):
        said = result.stderr.decode(errors="replace").partition("\n")[0][:300] or "its CONFIG block ends early"
        found = re.search(r"line (\d+): (.*)", said)
        raise UserError(f"{path}:{found[1]}: {found[2]}.\n  {remedy}" if found else f"{path}: {said}.\n  {remedy}")
    return dict(zip(_NAMES, values, strict=True))
