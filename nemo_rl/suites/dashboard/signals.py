"""What is watched in a run: each signal's curve, and the one number by which nights are compared."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from nemo_rl.tracking.digest import MetricSeries, thinned

MAX_POINTS = 100
_STEP_TIME = "timing/train/total_step_time"
_MEMORY = ("performance/gpu_memory_gb", "performance/host_memory_gb")


@dataclass(frozen=True)
class Signal:
    name: str
    metrics: tuple[str, ...]  # the first that the run has
    level: Callable[[Sequence[float]], float]
    tolerance: float  # a relative change that is never flagged, however steady the nights were
    higher_is_better: bool = False
    smallest: float = 0  # above 0, levels are compared as ratios, and those below it are all alike
    harmless: float = 0  # a level that is never too high
    offset: float = 0
    is_cost: bool = False  # it means something even in a run that learned nothing

    def curve(self, series: Mapping[str, MetricSeries]) -> MetricSeries | None:
        found = next((series[name] for name in self.metrics if name in series), None)
        if found is None or not self.offset:
            return found
        return MetricSeries(steps=found.steps, values=[None if v is None else v - self.offset for v in found.values])


SIGNALS = (
    Signal("reward", ("train/reward",), lambda v: fmean(v[len(v) * 3 // 4 :]), tolerance=0.05, higher_is_better=True),
    Signal("accuracy", ("validation/accuracy",), lambda v: v[-1], tolerance=0.05, higher_is_better=True),
    Signal("val_loss", ("validation/val_loss",), lambda v: v[-1], tolerance=0.05),
    Signal("error", ("train/token_mult_prob_error",), median, tolerance=0.5, smallest=1e-8, harmless=1e-5, offset=1),
    # The first step compiles and warms up.
    Signal("time", (_STEP_TIME,), lambda v: median(v[1:] or v), tolerance=0.15, smallest=1e-3, is_cost=True),
    Signal("memory", _MEMORY, max, tolerance=0.1, smallest=1e-3, is_cost=True),
)
_PHASES = {
    "Generation": ("generation",),
    "Rewards": ("reward_calculation",),
    "Log-probabilities": ("logprob_inference_prep", "policy_and_reference_logprobs"),
    "Training": ("training_prep", "policy_training"),
    "Refit": ("prepare_for_generation/total",),
    "Checkpoint": ("checkpointing",),
}
_OTHER_CURVES = {
    "loss": "train/loss",
    "length": "train/mean_gen_tokens_per_sample",
    "entropy": "train/approx_entropy",
    "gradient": "train/grad_norm",
}


def levels(series: Mapping[str, MetricSeries]) -> dict[str, float]:
    """Each signal's level, which is NaN if the signal was not finite at some step."""
    found = {}
    for signal in SIGNALS:
        if curve := signal.curve(series):
            finite = [value for value in curve.values if value is not None]
            found[signal.name] = signal.level(finite) if len(finite) == len(curve.values) else math.nan
    return found


def first_nan(series: Mapping[str, MetricSeries]) -> str:
    """A sentence on the first NaN, if any. A long run's points are means, so the NaN may be at an earlier step."""
    found = [
        (curve.steps[curve.values.index(None)], name)
        for name, curve in series.items()
        if name.startswith(("train/", "validation/")) and None in curve.values
    ]
    return "{1} is NaN or infinite by step {0}.".format(*min(found)) if found else ""


def curves(series: Mapping[str, MetricSeries]) -> dict[str, MetricSeries]:
    found = {signal.name: signal.curve(series) for signal in SIGNALS}
    found |= {name: series.get(metric) for name, metric in _OTHER_CURVES.items()}
    return {name: _thinned(curve) for name, curve in found.items() if curve}


def phases(series: Mapping[str, MetricSeries]) -> dict[str, list[float | None]]:
    """Each phase's seconds at each step of the `time` curve. The phases add up to that curve."""
    if not (total := series.get(_STEP_TIME)):
        return {}
    rest, found = _by_step(total), {}
    for phase, names in _PHASES.items():
        parts = [_by_step(series[key]) for name in names if (key := f"timing/train/{name}") in series]
        found[phase] = {step: sum(part.get(step, 0) for part in parts) for step in rest}
        rest = {step: max(seconds - found[phase][step], 0) for step, seconds in rest.items()}
    return {
        phase: _thinned(MetricSeries(steps=list(seconds), values=list(seconds.values()))).values
        for phase, seconds in (found | {"Other": rest}).items()
    }


def _thinned(curve: MetricSeries) -> MetricSeries:
    if len(curve.steps) <= MAX_POINTS:
        return curve
    return thinned(list(zip(curve.steps, curve.values, strict=True)), MAX_POINTS)


def _by_step(series: MetricSeries) -> dict[int, float]:
    return {step: value or 0 for step, value in zip(series.steps, series.values, strict=True)}
