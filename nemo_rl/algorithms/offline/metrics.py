"""An offline step's metrics, under NeMo-RL's names."""

import time

from nemo_rl.config import Config
from nemo_rl.distributed.monitor import NodeMonitor
from nemo_rl.policy.flops import utilisation
from nemo_rl.runtime.recovery import Restarts
from nemo_rl.tracking.metrics import Metrics, under
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker


class OfflineMetrics:
    def __init__(self, tracker: Tracker, config: Config, ranks: int, peak_flops: float, restarts: Restarts) -> None:
        self._tracker, self._ranks, self._peak_flops, self._restarts = tracker, ranks, peak_flops, restarts
        self._monitor = NodeMonitor(config.logger, config.cluster)
        self.timer = Timer()
        self._step_started = time.perf_counter()

    def start(self, step: int, metrics: Metrics, repeats_it: bool = False) -> Metrics:
        """Ends the set-up, whose time belongs to no step. With `repeats_it`, that step's row is written anew."""
        self.timer.take()
        self._monitor.start()
        self._restarts.has_started = True
        self._tracker.continue_after(step, repeats_it)
        if metrics:
            self._tracker.log(step, metrics)
        self._step_started = time.perf_counter()
        return metrics

    def after_update(self, train: Metrics) -> Metrics:
        train = {name: value for name, value in train.items() if name != "flops"} | self._restarts.metrics()
        return under("train", train) | {"timing/train/total_step_time": time.perf_counter() - self._step_started}

    def log_step(self, step: int, train: Metrics, validation: Metrics) -> Metrics:
        metrics, seconds = self.after_update(train) | validation, self.timer.take()
        elapsed = metrics["timing/train/total_step_time"] - validation.get("timing/validation/total_validation_time", 0)
        rate = train["global_valid_toks"] / elapsed / self._ranks
        metrics |= under("timing/train", seconds | {"total_step_time": elapsed, "valid_tokens_per_sec_per_gpu": rate})
        metrics["performance/tokens_per_sec_per_gpu"] = train["total_num_tokens"] / elapsed / self._ranks
        rates = utilisation(train["flops"], seconds["policy_training"], self._ranks, self._peak_flops)
        metrics |= under("performance", rates)
        metrics |= self._monitor.take()
        self._tracker.log(step, metrics)
        self._step_started = time.perf_counter()
        return metrics
