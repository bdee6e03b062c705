"""A summary of a run's log folder, of bounded size. These models are part of the history's stored format."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import xxhash
import yaml
from pydantic import BaseModel, model_validator

from nemo_rl.config.problems import is_within
from nemo_rl.config.tree import walk
from nemo_rl.errors import UserError
from nemo_rl.tracking.metrics import read_metrics_lines
from nemo_rl.tracking.samples import Kind, LoggedSample, launch_folders, read_samples, sample_files

MAX_POINTS, MAX_CHARACTERS = 200, 2000
_GROUPS, _LINES_READ = 4, 1024
_STEPS_WITH_SAMPLES: dict[Kind, int] = {"train": 6, "val": 2}
_KEPT = (
    *(f"train/{name}" for name in ("reward", "loss", "grad_norm", "approx_entropy", "mean_gen_tokens_per_sample")),
    *(f"train/{name}" for name in ("token_mult_prob_error", "gen_kl_error", "truncation_rate", "accuracy")),
    *(f"validation/{name}" for name in ("accuracy", "reward", "pass@", "dataset/", "val_loss", "loss")),
    "critic/",
    "timing/train/",
    "performance/",
)
_CHANGES_NO_RESULT = ("logger", "checkpointing.checkpoint_dir")


class MetricSeries(BaseModel):
    steps: list[int]
    values: list[float | None]  # None is a value that was not finite

    @model_validator(mode="after")
    def _one_value_a_step(self) -> "MetricSeries":
        if not 0 < len(self.steps) == len(self.values):
            raise ValueError("a series needs as many values as steps")
        return self


class Response(BaseModel):
    """What a history keeps of a logged sample."""

    group: int
    prompt: str
    response: str
    finish_reason: str
    reward: float | None
    components: dict[str, float | None] = {}
    format_version: int = 1


class SampledStep(BaseModel):
    kind: Kind
    step: int
    responses: list[Response]


class Digest(BaseModel):
    series: dict[str, MetricSeries] = {}
    samples: list[SampledStep] = []
    settings: dict[str, Any] = {}  # by dotted key


def read_digest(log_dir: Path) -> Digest:
    """Summarises a run at any stage. A run that died before its first step gives an empty digest."""
    rows = _rows(log_dir)
    samples = []
    for kind, count in _STEPS_WITH_SAMPLES.items():
        files = sample_files(log_dir, kind)
        for step in _spread(list(files), count):
            samples.append(SampledStep(kind=kind, step=step, responses=_responses(files[step])))
    recipes = [launch / "config.yaml" for launch in launch_folders(log_dir) if (launch / "config.yaml").exists()]
    return Digest(series=_series(rows), samples=samples, settings=_settings(recipes[-1]) if recipes else {})


def config_hash(settings: dict[str, Any]) -> str:
    """A hash of `Config.settings()` or `Digest.settings`, without the logger's keys and the checkpoints' folder."""
    return xxhash.xxh3_64_hexdigest(json.dumps(_relevant_settings(settings), sort_keys=True, default=str).encode())[:12]


def _relevant_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in walk(settings)
        if not isinstance(value, dict | list) and not any(is_within(key, section) for section in _CHANGES_NO_RESULT)
    }


def _settings(path: Path) -> dict[str, Any]:
    try:
        return _relevant_settings(yaml.load(path.read_bytes(), yaml.CSafeLoader))
    except yaml.YAMLError as error:
        raise UserError(f"{path}: it is damaged.\n  {' '.join(str(error).split())}\n  Remove that file.") from None


def _rows(log_dir: Path) -> dict[int, dict[str, float | None]]:
    """Metrics by step, in order. Two lines of the same step are merged."""
    rows = defaultdict[int, dict[str, float | None]](dict)
    for line in sorted(read_metrics_lines(log_dir), key=lambda line: line.step):
        rows[line.step] |= line.model_extra or {}
    return rows


def _series(rows: dict[int, dict[str, float | None]]) -> dict[str, MetricSeries]:
    points = defaultdict(list)
    for step, row in rows.items():
        for name, value in row.items():
            points[name].append((step, value))
    return {name: thinned(points[name], MAX_POINTS) for name in points if name.startswith(_KEPT)}


def thinned(points: Sequence[tuple[int, float | None]], limit: int) -> MetricSeries:
    """Downsamples to means of neighbouring steps, each under its last step. A non-finite value makes its mean None."""
    width = math.ceil(len(points) / limit)
    steps: list[int] = []
    values: list[float | None] = []
    for start in range(0, len(points), width):
        part = points[start : start + width]
        finite = [value for _, value in part if value is not None and math.isfinite(value)]
        steps.append(part[-1][0])
        values.append(float(f"{fmean(finite):.9g}") if len(finite) == len(part) else None)
    return MetricSeries(steps=steps, values=values)


def _spread(steps: list[int], count: int) -> list[int]:
    return sorted({steps[round(index * (len(steps) - 1) / (count - 1))] for index in range(count)}) if steps else []


def _responses(path: Path) -> list[Response]:
    """The best and the worst response in each of the first few groups. A verifier's failure counts as the worst."""
    kept = []
    samples = (sample for sample in islice(read_samples(path), _LINES_READ) if not sample.passed_over)
    groups = groupby(samples, key=lambda response: response.group)
    for _, group in islice(groups, _GROUPS):
        ranked = sorted(group, key=lambda response: math.inf if response.reward is None else -response.reward)
        kept += ranked[:1] + ranked[1:][-1:]
    return list(map(_response, kept))


def _response(sample: LoggedSample) -> Response:
    kept = sample.model_dump(include={"group", "finish_reason", "reward", "components"})
    return Response(prompt=shortened(sample.prompt), response=shortened(sample.response), **kept)


def shortened(text: str) -> str:
    """Cuts the middle out of a long text, since an answer or an error's cause comes last."""
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out ...]\n{text[-half:]}"
