"""Where a step's metrics go."""

import json
import math
from pathlib import Path
from typing import Any, Protocol

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.logger import WandbConfig

FORMAT_VERSION = 1
Metrics = dict[str, float]


class Sink(Protocol):
    def write(self, step: int, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    def __init__(self, path: Path) -> None:
        self._file = path.open("a", buffering=1)

    def write(self, step: int, metrics: Metrics) -> None:
        # JSON has no NaN.
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._file.write(json.dumps({"step": step, **values, "format_version": FORMAT_VERSION}) + "\n")

    def close(self) -> None:
        self._file.close()


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder)

    def write(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, config: WandbConfig, folder: Path, settings: dict[str, Any]) -> None:
        import wandb

        try:
            self._run = wandb.init(config.entity, config.project, folder, name=config.name, config=settings)
        except wandb.errors.Error as error:
            remedy = "Set WANDB_API_KEY, or WANDB_MODE=offline, or turn it off."
            raise refuse("logger.wandb_enabled", f"W&B did not start: {error}", remedy) from None

    def write(self, step: int, metrics: Metrics) -> None:
        self._run.log(metrics, step=step)

    def close(self) -> None:
        self._run.finish()
