"""What a person watching the run sees."""

import logging
import time
from collections.abc import Sequence
from datetime import timedelta

from nemo_rl.records.trajectory import Trajectory
from nemo_rl.tracking.metrics import Metrics

logger = logging.getLogger(__name__)

_SHOWN = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:+.4f}",
    "train/grad_norm": "grad norm {:.3g}",
    "train/token_mult_prob_error": "prob error {:.5f}",
    "train/mean_gen_tokens_per_sample": "length {:.1f}",
    "timing/train/total_step_time": "{:.1f} s",
}
_VALIDATION = {
    "validation/accuracy": "accuracy {:.3f}",
    "validation/reward": "reward {:.3f}",
    "validation/avg_length": "length {:.1f}",
}
_EXCERPT = 200


class Console:
    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._first: tuple[int, float] | None = None

    def write(self, step: int, metrics: Metrics) -> None:
        if "train/reward" in metrics:
            parts = [text.format(metrics[name]) for name, text in _SHOWN.items() if name in metrics]
            left = timedelta(seconds=round(self._step_seconds(step, metrics) * max(self._last_step - step, 0)))
            logger.info("step %d/%d | %s | %s left", step, self._last_step, " | ".join(parts), left)
        if parts := [text.format(metrics[name]) for name, text in _VALIDATION.items() if name in metrics]:
            logger.info("step %d validation | %s", step, " | ".join(parts))

    def _step_seconds(self, step: int, metrics: Metrics) -> float:
        """Seconds per step. The first step compiles and warms up, so it counts only until there is a second."""
        if self._first is None:
            self._first = step, time.monotonic()
            return metrics["timing/train/total_step_time"]
        return (time.monotonic() - self._first[1]) / (step - self._first[0])


def show_samples(samples: Sequence[tuple[str, Trajectory]]) -> None:
    """Logs samples as Python literals, so that a model's output cannot drive the terminal."""
    for question, trajectory in samples:
        logger.info("  %r -> %r (reward %s)", _excerpt(question), _excerpt(trajectory.text), trajectory.reward)


def _excerpt(text: str) -> str:
    return text if len(text) <= _EXCERPT else f"{text[: _EXCERPT // 2]} ... {text[-_EXCERPT // 2 :]}"
