"""Logging a step, which happens beside the next one: its row of metrics has the result of its refit's proof."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from nemo_rl.rollout.samples import logged_samples
from nemo_rl.rollout.validation import Validation
from nemo_rl.runtime.proof import Proof
from nemo_rl.tracking.console import show_samples
from nemo_rl.tracking.metrics import Metrics, under
from nemo_rl.tracking.samples import LoggedSample
from nemo_rl.tracking.tracker import Tracker


@dataclass
class StepReport:
    tracker: Tracker
    step: int
    metrics: Metrics
    samples: Callable[[], Iterable[LoggedSample]] | None  # the step's own, until they are written
    validation: Validation | None
    _shown: Iterable[LoggedSample] = ()

    def log_after(self, proof: Proof | None, then: Callable[[], None]) -> None:
        """The samples take most of the time. They are written when the engines have answered, and all are at work."""

        def log() -> None:
            self.metrics |= under("train", proof.metrics if proof else {})
            self.log()
            then()

        def write_early(_: object) -> None:
            with contextlib.suppress(OSError):  # `log` tries again, where an error ends the run
                self._write_samples()

        if proof and proof.is_open:
            proof.on_end = log
            proof.answered.add_done_callback(write_early)
        else:
            log()

    def log(self) -> None:
        self.tracker.log(self.step, self.metrics)
        self._write_samples()
        show_samples(list(self._shown))
        if self.validation:
            self.tracker.keep_samples("val", self.step, logged_samples(self.validation.groups))

    def _write_samples(self) -> None:
        if self.samples:
            self._shown, self.samples = self.tracker.write_samples("train", self.step, self.samples()), None
