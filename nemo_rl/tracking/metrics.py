"""A step's metrics, and the stored format of a line of metrics.jsonl.

A step has a second line, with only validation metrics, if it turned out to be the last after it was logged.
"""

import json
import math

from pydantic import BaseModel

FORMAT_VERSION = 1  # of metrics.jsonl and of the samples' files
Metrics = dict[str, float]


class MetricsLine(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, float | None]  # the metrics; None is a value that was not finite
    step: int
    format_version: int = FORMAT_VERSION


def metrics_line(step: int, metrics: Metrics) -> str:
    values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    return json.dumps({"step": step, **values, "format_version": FORMAT_VERSION}) + "\n"
