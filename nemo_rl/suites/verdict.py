"""How a script's run ended: `result.json` in its folder."""

import math
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from nemo_rl.suites.expressions import Outcome
from nemo_rl.suites.files import read_record, write_record
from nemo_rl.suites.metrics import Metrics, last_step

RESULT = "result.json"
CHECKS = "checks.json"


@dataclass(frozen=True)
class SuiteVerdict:
    failure: str | None
    steps: int = 0
    final: bool = False  # it reached the last step and was checked, so another job has nothing to add
    seconds: float = 0  # of all its jobs
    checks: list[Outcome] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        write_record(folder / RESULT, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "SuiteVerdict | None":
        if not (folder / RESULT).exists():
            return None
        record = read_record(folder / RESULT, *(f.name for f in fields(cls)))
        record["checks"] = [Outcome(**check) for check in record["checks"]]
        return cls(**record)


def read_checks(path: Path) -> list[Outcome]:
    return [Outcome(**check) for check in read_record(path, "checks")["checks"]] if path.exists() else []


def add_checks(path: Path, outcomes: list[Outcome]) -> None:
    write_record(path, {"checks": list(map(asdict, read_checks(path) + outcomes))})


def judge(
    script: str, status: int, metrics: Metrics, max_steps: int, checks: list[Outcome], seconds: float
) -> SuiteVerdict:
    """NeMo-RL's scripts skip their checks and exit with 0 when a run stops short, so a status of 0 proves nothing."""
    steps = last_step(metrics)
    failed = [check for check in checks if not check.passed]
    unchecked = not checks and re.search(r"^[^#\n]*check_metrics", script, re.MULTILINE)
    failure: str | None
    if steps < max_steps:
        failure = f"It stopped at step {steps} of {max_steps}" + (f", with exit status {status}." if status else ".")
    elif failed:
        failure = "; ".join(f"{check.expression} failed ({check.detail})" for check in failed) + "."
    elif status:
        failure = f"The script ended with exit status {status}."
    elif unchecked:
        failure = "The script skipped its checks. If it tests the last step with jq, is jq installed?"
    else:
        failure = _first_nan(metrics)
    return SuiteVerdict(failure, steps, steps >= max_steps and (bool(checks) or not failure), seconds, checks)


def _first_nan(metrics: Metrics) -> str | None:
    found = [
        (step, name)
        for name, values in metrics.items()
        if name.startswith(("train/", "validation/"))
        for step, value in values.items()
        if not math.isfinite(value)
    ]
    return "{1} is NaN or infinite at step {0}.".format(*min(found)) if found else None
