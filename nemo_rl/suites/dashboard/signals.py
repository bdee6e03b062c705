"""What is watched in a run: each signal's curve, and the one number by which nights are compared."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from nemo_rl.tracking.digest import Series, thinned

MAX_POINTS = 100
_STEP_TIME = "timing/train/total_step_time"


@dataclass(frozen=True)
class Signal:
    name: str
    metrics: tuple[str, ...]  # the first that the run has
    level: Callable[[Sequence[float]], float]
    higher_is_better: bool
    tolerance: float  # a relative change that is never flagged, however steady the nights were
    smallest: float = 0  # above 0, levels are compared as ratios, and those below it are all alike
    harmless: float = 0  # a level that is never too high
    offset: float = 0
    is_cost: bool = False  # it means something even in a run that learned nothing

    def curve(self, series: Mapping[str, Series]) -> Series | None:
        found = next((series[name] for name in self.metrics if name in series), None)
        if found is None or not self.offset:
            return found
        return Series(steps=found.steps, values=[None if v is None else v - self.offset for v in found.values])


SIGNALS = (
    Signal("reward", ("train/reward",), lambda values: fmean(values[len(values) * 3 // 4 :]), True, 0.05),
    Signal("accuracy", ("validation/accuracy",), lambda values: values[-1], True, 0.05),
    Signal("error", ("train/token_mult_prob_error",), median, False, 0.5, smallest=1e-8, harmless=1e-5, offset=1),
    # The first step compiles and warms up.
    Signal("time", (_STEP_TIME,), lambda values: median(values[1:] or values), False, 0.15, 1e-3, is_cost=True),
    Signal("memory", ("performance/gpu_memory_gb", "performance/host_memory_gb"), max, False, 0.1, 1e-3, is_cost=True),
)
_PHASES = {
    "Generation": ("generation",),
    "Rewards": ("reward_calculation",),
    "Log-probabilities": ("logprob_inference_prep", "policy_and_reference_logprobs"),
    "Training": ("training_prep", "policy_training"),
    "Refit": ("prepare_for_generation/total",),
    "Checkpoint": ("checkpointing",),
}
_OTHERS = {
    "length": "train/mean_gen_tokens_per_sample",
    "entropy": "train/approx_entropy",
    "gradient": "train/grad_norm",
}


def levels(series: Mapping[str, Series]) -> dict[str, float]:
    """NaN for a signal that was not finite at some step."""
    found = {}
    for signal in SIGNALS:
        if curve := signal.curve(series):
            finite = [value for value in curve.values if value is not None]
            found[signal.name] = signal.level(finite) if len(finite) == len(curve.values) else math.nan
    return found


def first_nan(series: Mapping[str, Series]) -> str:
    """As a sentence, or empty. A long run's points are means, so the step is the last that it can have been."""
    found = [
        (own.steps[own.values.index(None)], name)
        for name, own in series.items()
        if name.startswith(("train/", "validation/")) and None in own.values
    ]
    return "{1} is NaN or infinite by step {0}.".format(*min(found)) if found else ""


def curves(series: Mapping[str, Series]) -> dict[str, Series]:
    found = {signal.name: signal.curve(series) for signal in SIGNALS}
    found |= {name: series.get(metric) for name, metric in _OTHERS.items()}
    return {
        name: thinned(list(zip(own.steps, own.values, strict=True)), MAX_POINTS) for name, own in found.items() if own
    }


def phases(series: Mapping[str, Series]) -> dict[str, list[float | None]]:
    """Seconds at each step of the `time` curve. They add up to it."""
    if not (total := series.get(_STEP_TIME)):
        return {}
    rest, found = _by_step(total), {}
    for phase, names in _PHASES.items():
        parts = [_by_step(series[key]) for name in names if (key := f"timing/train/{name}") in series]
        found[phase] = {step: sum(part.get(step, 0) for part in parts) for step in rest}
        rest = {step: max(seconds - found[phase][step], 0) for step, seconds in rest.items()}
    return {phase: thinned(list(own.items()), MAX_POINTS).values for phase, own in (found | {"Other": rest}).items()}


def _by_step(series: Series) -> dict[int, float]:
    return {step: value or 0 for step, value in zip(series.steps, series.values, strict=True)}
