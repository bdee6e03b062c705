"""A step's metrics, and the stored format of a line of metrics.jsonl.

A step has a second line, with only validation metrics, if it turned out to be the last after it was logged.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from nemo_rl.tracking.stored import read_lines

FORMAT_VERSION = 1
Metrics = dict[str, float]


class MetricsLine(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, float | None]  # the metrics; None is a value that was not finite
    step: int
    format_version: int = FORMAT_VERSION


def metrics_line(step: int, metrics: Metrics) -> str:
    values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    return json.dumps({"step": step, **values, "format_version": FORMAT_VERSION}) + "\n"


def read_metrics_lines(log_dir: Path) -> Iterator[MetricsLine]:
    """A run that died before its first step has none."""
    if (path := log_dir / "metrics.jsonl").exists():
        yield from read_lines(MetricsLine, path, FORMAT_VERSION, "Remove that line, or leave this run out.")


def under(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
