"""Where a step's metrics go."""

import json
import math
from pathlib import Path
from typing import Protocol

FORMAT_VERSION = 1
Metrics = dict[str, float]


class Sink(Protocol):
    def write(self, step: int, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    def __init__(self, path: Path) -> None:
        self._file = path.open("a", buffering=1)

    def write(self, step: int, metrics: Metrics) -> None:
        # JSON has no NaN.
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._file.write(json.dumps({"step": step, **values, "format_version": FORMAT_VERSION}) + "\n")

    def close(self) -> None:
        self._file.close()
