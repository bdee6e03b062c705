"""A run's metrics in the shape that checks read, `{metric: {"step": value}}`, which is NeMo-RL's."""

import json
import math
import re
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.suites.files import parse_json, read_text

MAX_BYTES = 256 << 20
Metrics = dict[str, dict[int, float]]


def last_step(metrics: Metrics) -> int:
    return max(metrics.get("train/loss", ()), default=0)


def read_dump(path: Path) -> Metrics:
    stored = parse_json(read_text(path, MAX_BYTES), path)
    shape = 'Write {"train/loss": {"1": 0.5}}, as tests/json_dump_tb_logs.py does.'
    if not isinstance(stored, dict):
        raise UserError(f"{path}: holds no metrics.\n  {shape}")
    metrics: Metrics = {}
    for name, values in stored.items():
        if not isinstance(values, dict) or not all(re.fullmatch("[0-9]{1,18}", step) for step in values):
            raise UserError(f"{path}: {name} does not map steps to values.\n  {shape}")
        metrics[name] = {int(step): _number(value, f"{path}: {name} at step {step}") for step, value in values.items()}
    return metrics


def write_dump(metrics: Metrics, path: Path) -> None:
    """Writes null for a value that is not finite, as JSON has no NaN."""
    stored = {
        name: {step: value if math.isfinite(value) else None for step, value in sorted(values.items())}
        for name, values in sorted(metrics.items())
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(stored, indent=2) + "\n")


def read_log(path: Path) -> Metrics:
    """Reads a run's metrics.jsonl. A step may have a second line, with its validation."""
    metrics: Metrics = {}
    lines = read_text(path, MAX_BYTES).split("\n")
    if not lines[-1].rstrip().endswith("}"):
        lines.pop()  # the run was killed as it wrote this one, so the step does not count
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        row = parse_json(line, path, number)
        if not isinstance(row, dict) or not isinstance(row.get("step"), int):
            raise UserError(f'{path}:{number}: has no "step".\n  Give the metrics.jsonl of a run.')
        for name in row.keys() - {"step", "format_version"}:
            metrics.setdefault(name, {})[row["step"]] = _number(row[name], f"{path}:{number}: {name}")
    return metrics


def read_events(files: list[Path]) -> Metrics:
    """Reads TensorBoard's files. Where launches overlap, the later one's value holds."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = []
    for file in files:
        events = EventAccumulator(str(file), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
        found += [
            (e.wall_time, name, e.step, e.value) for name in events.Tags()["scalars"] for e in events.Scalars(name)
        ]
    metrics: Metrics = {}
    for _, name, step, value in sorted(found, key=lambda event: event[0]):
        metrics.setdefault(name, {})[step] = value
    return metrics


def _number(value: Any, place: str) -> float:
    if value is None:
        return math.nan
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise UserError(f"{place} is not a number.\n  Write a number without quotes, or null.")
    return value
