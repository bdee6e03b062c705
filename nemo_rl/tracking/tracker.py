"""A run's log folder: `metrics.jsonl`, and a folder for each launch."""

import fcntl
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.records.trajectory import Trajectory
from nemo_rl.tracking.console import Console, show_samples
from nemo_rl.tracking.sinks import FORMAT_VERSION, JsonLines, Metrics, Sink, TensorBoard, WeightsAndBiases

logger = logging.getLogger(__name__)


class Tracker:
    def __init__(self, config: LoggerConfig, settings: dict[str, Any], last_step: int) -> None:
        self._config, root = config, Path(config.log_dir).expanduser()
        try:
            root.mkdir(parents=True, exist_ok=True)
            self._lock = (root / ".lock").open("w")
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refuse("logger.log_dir", f"Another run is writing to {root}.", "Give this one its own.") from None
        except OSError as error:
            raise refuse("logger.log_dir", f"It cannot be written: {error}.", "Choose another folder.") from None
        launches = [int(path.name[4:]) for path in root.glob("exp_*") if path.name[4:].isdigit()]
        self.folder = root / f"exp_{max(launches, default=0) + 1:03d}"
        self.folder.mkdir()
        (self.folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))

        metrics = root / "metrics.jsonl"
        if metrics.exists() and metrics.stat().st_size:
            kept = metrics.rename(self.folder / "earlier_metrics.jsonl")
            logger.info("An earlier run's metrics are now in %s.", kept)
        self._sinks: list[Sink] = [JsonLines(metrics), Console(last_step)]
        if config.tensorboard_enabled:
            self._sinks.append(TensorBoard(self.folder / "tensorboard"))
        if config.wandb_enabled:
            self._sinks.append(WeightsAndBiases(config.wandb, self.folder, settings))

    def log(self, step: int, metrics: Metrics) -> None:
        for sink in self._sinks:
            sink.write(step, metrics)

    def keep_samples(self, kind: str, step: int, samples: Sequence[tuple[str, Trajectory]]) -> None:
        """`kind` is train or val; a sample is a question and a response to it."""
        write_samples(self.folder / f"{kind}_data_step{step}.jsonl", samples)
        show_samples(samples[: 1 if kind == "train" else self._config.num_val_samples_to_print])

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()
        self._lock.close()


def write_samples(path: Path, samples: Sequence[tuple[str, Trajectory]]) -> None:
    with path.open("w") as file:
        for question, trajectory in samples:
            record = {
                "group": trajectory.group,
                "prompt": question,
                "response": trajectory.text,
                "finish_reason": trajectory.finish_reason,
                "reward": trajectory.reward,
                "components": trajectory.components,
                "format_version": FORMAT_VERSION,
            }
            file.write(json.dumps(record) + "\n")
