"""A suite script, and what it asks of a cluster: in an #SBATCH line, or in a CONFIG block as NeMo-RL's scripts do."""

import math
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.errors import UserError
from nemo_rl.suites.files import read_text

MAX_BYTES = 256 << 10
_SECONDS = 60
_NOT_IN_SBATCH = ("MAX_STEPS", "STEPS_PER_RUN", "NUM_RUNS", "SEGMENT_SIZE", "JOB_REAPER_COMMENT")
_NAMES = ("NUM_NODES", "GPUS_PER_NODE", "NUM_MINUTES", *_NOT_IN_SBATCH)
_SBATCH = re.compile(r"#SBATCH --nodes=(\d+)(?: --gpus-per-node=(\d+))? --time=(\d+)(?: --exclusive)?\s*")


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
    lines = _settings(path, read_text(path, MAX_BYTES).split("\n"))
    values = _evaluate(path, "\n".join(lines))

    def number(name: str, default: int | None = None, least: int = 1) -> int:
        text = values[name]
        if not text and default is not None:
            return default
        if not text:
            raise UserError(f"{path}: does not set {name}.\n  Add {name}=<number>, inside any CONFIG block.")
        if not re.fullmatch("0|[1-9][0-9]{0,8}", text) or int(text) < least:
            line = max((n for n, code in enumerate(lines, 1) if f"{name}=" in code.partition("#")[0]), default=1)
            raise UserError(f"{path}:{line}: {name} is {text[:40]!r}.\n  Give a whole number, {least} or more.")
        return int(text)

    max_steps = number("MAX_STEPS")
    steps_per_run = number("STEPS_PER_RUN", default=max_steps)
    runs = number("NUM_RUNS", default=math.ceil(max_steps / steps_per_run))
    if runs * steps_per_run < max_steps:
        raise UserError(
            f"{path}: {runs} runs of {steps_per_run} steps do not reach MAX_STEPS = {max_steps}.\n  Leave NUM_RUNS out."
        )
    return Script(
        path=path,
        nodes=number("NUM_NODES"),
        gpus_per_node=number("GPUS_PER_NODE", default=8, least=0),
        max_steps=max_steps,
        runs=runs,
        minutes=number("NUM_MINUTES"),
        segment_size=number("SEGMENT_SIZE", default=0) or None,
        comment=values["JOB_REAPER_COMMENT"],
    )


def _settings(path: Path, lines: list[str]) -> list[str]:
    """The script's settings as lines of bash. Other lines are blanked, so that line numbers still hold."""
    if begin := _marker(lines, "BEGIN", after=0):
        if not (end := _marker(lines, "END", after=begin)):
            raise UserError(f"{path}: has no line `# ===== END CONFIG =====`.\n  Add it below the settings.")
        return [""] * begin + lines[begin:end]
    settings = [line if line.partition("=")[0] in _NOT_IN_SBATCH else "" for line in lines]
    for index, line in enumerate(lines):
        if size := _SBATCH.fullmatch(line):
            settings[index] = f"NUM_NODES={size[1]} GPUS_PER_NODE={size[2] or 0} NUM_MINUTES={size[3]}"
            return settings
    example = "#SBATCH --nodes=2 --gpus-per-node=8 --time=240 --exclusive"
    raise UserError(f"{path}: does not give its size.\n  Add a line of exactly this form, in minutes: {example}")


def _marker(lines: list[str], word: str, after: int) -> int | None:
    """The number of the line that begins or ends the CONFIG block."""
    pattern = rf"\s*#\s*=+\s*{word}\s+CONFIG\s*=+\s*"
    return next((n for n, line in enumerate(lines, 1) if n > after and re.fullmatch(pattern, line)), None)


def _evaluate(path: Path, block: str) -> dict[str, str]:
    """Bash evaluates the settings, so that the launcher and the script cannot read them differently."""
    shown = " ".join(f'"${{{name}:-}}"' for name in _NAMES)
    program = f"{block}\nprintf '\\0%s' {shown}\n"
    environment = {name: value for name, value in os.environ.items() if name not in _NAMES}
    remedy = "Keep the settings to lines such as MAX_STEPS=20, which need nothing from the rest of the script."
    try:
        result = subprocess.run(
            ["bash", "-eu"], input=program.encode(), env=environment, capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{path}: its settings take more than {_SECONDS} s.\n  {remedy}") from None
    _, *values = result.stdout.decode(errors="replace").split("\0")
    if result.returncode or result.stderr or len(values) != len(_NAMES):
        said = result.stderr.decode(errors="replace").partition("\n")[0][:300] or "its settings end early"
        found = re.search(r"line (\d+): (.*)", said)
        raise UserError(f"{path}:{found[1]}: {found[2]}.\n  {remedy}" if found else f"{path}: {said}.\n  {remedy}")
    return dict(zip(_NAMES, values, strict=True))
