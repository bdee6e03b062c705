"""What a person watching the run sees."""

import logging
import re
import time
from collections.abc import Sequence
from datetime import timedelta

from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.samples import LoggedSample

logger = logging.getLogger(__name__)

_SHOWN = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:+.4f}",
    "train/accuracy": "accuracy {:.3f}",
    "train/grad_norm": "grad norm {:.3g}",
    "critic/loss": "critic loss {:.4f}",
    "train/token_mult_prob_error": "prob error {:.5f}",
    "train/mean_gen_tokens_per_sample": "length {:.1f}",
    "timing/train/total_step_time": "{:.1f} s",
}
_EXCERPT = 200


class Console:
    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._first: tuple[int, float] | None = None

    def write(self, step: int, metrics: Metrics) -> None:
        if "timing/train/total_step_time" in metrics:
            parts = [text.format(metrics[name]) for name, text in _SHOWN.items() if name in metrics]
            left = timedelta(seconds=round(self._step_seconds(step, metrics) * max(self._last_step - step, 0)))
            logger.info("step %d/%d | %s | %s left", step, self._last_step, " | ".join(parts), left)
        if summary := _validation_summary(metrics, "validation/"):
            logger.info("step %d validation | %s", step, summary)
        datasets = [
            found[1] for name in metrics if (found := re.fullmatch("validation/dataset/([^/]+)/(reward|rows)", name))
        ]
        for name in datasets if len(datasets) > 1 else ():
            summary = _validation_summary(metrics, f"validation/dataset/{name}/")
            logger.info("  %s | %s", name.ljust(max(map(len, datasets))), summary)

    def _step_seconds(self, step: int, metrics: Metrics) -> float:
        """Seconds per step. The first step compiles and warms up, so it counts only until there is a second."""
        if self._first is None:
            self._first = step, time.monotonic()
            return metrics["timing/train/total_step_time"]
        return (time.monotonic() - self._first[1]) / (step - self._first[0])


def _validation_summary(metrics: Metrics, prefix: str) -> str:
    own = {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
    n = max((int(name[5:]) for name in own if re.fullmatch(r"pass@\d+", name)), default=1)
    parts = [
        f"{name} {own[name]:.3f}"
        for name in ["val_loss", "loss", "accuracy", *[f"pass@{n}"] * (n > 1), "reward"]
        if name in own
    ]
    if named := [f"{name[7:]} {value:.3f}" for name, value in own.items() if name.startswith("reward/")]:
        parts[-1] += f" ({', '.join(named)})"
    return " | ".join([*parts, f"length {own['avg_length']:.1f}"] if "avg_length" in own else parts)


def show_samples(samples: Sequence[LoggedSample]) -> None:
    """Logs samples as Python literals, so that a model's output cannot drive the terminal."""
    for sample in samples:
        reward = "failed" if sample.reward is None else f"{sample.reward:g}"
        logger.info("  %r -> %r (reward %s)", excerpt(sample.prompt), excerpt(sample.response), reward)


def excerpt(text: str) -> str:
    return text if len(text) <= _EXCERPT else f"{text[: _EXCERPT // 2]} ... {text[-_EXCERPT // 2 :]}"
