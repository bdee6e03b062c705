"""What a log folder has beyond a history's digest: every metric, and more samples with their data set and gold."""

import json
import math
from collections import defaultdict
from functools import lru_cache
from itertools import chain, count, groupby, islice, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

from nemo_rl.tracking.digest import MAX_POINTS, MetricSeries, shortened, thinned
from nemo_rl.tracking.metrics import read_metrics_lines
from nemo_rl.tracking.samples import Kind, LoggedSample, read_samples, sample_files

_STEPS = 8  # of each kind, besides the last
_PROMPTS: dict[Kind, int] = {"train": 4, "val": 8}
_SHOWN = {"group", "finish_reason", "reward", "components", "dataset", "row"}


def every_series(log_dir: Path) -> dict[str, MetricSeries]:
    """Leaves out the readings of single GPUs, of which a run may have thousands."""
    points = defaultdict[str, dict[int, float | None]](dict)
    for line in read_metrics_lines(log_dir):
        for name, value in (line.model_extra or {}).items():
            points[name][line.step] = value
    return {
        name: thinned(sorted(own.items()), MAX_POINTS) for name, own in points.items() if not name.startswith("ray/")
    }


def sampled_steps(log_dir: Path) -> list[dict[str, Any]]:
    found = []
    for kind in _PROMPTS:
        files = sample_files(log_dir, kind)
        for step in round_steps(list(files)):
            stat = files[step].stat()
            responses = _responses(files[step], kind, (stat.st_mtime_ns, stat.st_size))
            found.append({"kind": kind, "step": step, "responses": responses})
    return found


def round_steps(steps: list[int]) -> list[int]:
    """The first step of each stride, and the last step. Strides double, so that runs of any length share steps."""
    strides = chain([1], (5 * 2**power for power in count()))
    stride = next(stride for stride in strides if len({step // stride for step in steps}) <= _STEPS)
    return sorted({next(own) for _, own in groupby(steps, key=lambda step: step // stride)} | set(steps[-1:]))


@lru_cache(maxsize=512)  # --watch asks again and again
def _responses(path: Path, kind: Kind, version: object) -> list[dict[str, Any]]:
    """The first prompts, taken in turn from each data set. Only a validation's file has the sets one after another."""
    samples = (sample for sample in read_samples(path) if not sample.passed_over)
    groups = (list(group) for _, group in groupby(samples, key=lambda sample: sample.group))
    by_dataset = defaultdict[str | None, list[list[dict[str, Any]]]](list)
    for group in islice(groups, _PROMPTS[kind] if kind == "train" else None):
        if len(kept := by_dataset[group[0].dataset]) < _PROMPTS[kind]:
            kept.append(_best_and_worst(group))
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_dataset.values())))
    return list(chain.from_iterable(islice(in_turn, max(_PROMPTS[kind], len(by_dataset)))))


def _best_and_worst(group: list[LoggedSample]) -> list[dict[str, Any]]:
    ranked = sorted(group, key=lambda sample: math.inf if sample.reward is None else -sample.reward)
    rewards = [sample.reward for sample in group if sample.reward is not None and math.isfinite(sample.reward)]
    whole = {"group_size": len(group), "group_reward": fmean(rewards) if len(rewards) == len(group) else None}
    return [_shown(sample) | whole for sample in ranked[:1] + ranked[1:][-1:]]


def _shown(sample: LoggedSample) -> dict[str, Any]:
    texts = {"prompt": sample.prompt, "response": sample.response, "gold": sample.gold, "error": sample.error}
    facts: dict[str, Any] = json.loads(sample.model_dump_json(include=_SHOWN))  # NaN becomes null
    return facts | {name: shortened(text) for name, text in texts.items() if text is not None}
