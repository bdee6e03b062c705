"""A run's log folder: `metrics.jsonl`, and a folder for each launch."""

import errno
import fcntl
import logging
import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import yaml

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.tracking.console import Console, show_samples
from nemo_rl.tracking.identity import Identity
from nemo_rl.tracking.metrics import Metrics, metrics_line
from nemo_rl.tracking.relay import Relay
from nemo_rl.tracking.samples import FIRST_LAUNCH, Kind, LoggedSample, file_name, write_samples
from nemo_rl.tracking.weights_and_biases import WeightsAndBiases, log_in

logger = logging.getLogger(__name__)


@contextmanager
def claim_folder(folder: str | Path, key: str) -> Iterator[None]:
    """Locks a folder, since two runs in it would mix their files. `key` is the recipe's key that names the folder."""
    folder = Path(folder).expanduser()
    with ExitStack() as closing:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.lockf(closing.enter_context((folder / ".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refuse(key, f"Another run is writing to {folder}.", "Give this one its own.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK):
                raise refuse(key, f"It cannot be written: {error}.", "Choose another folder.") from None
            logger.warning("The file system of %s has no locks: start no second run in it.", folder)
        yield


def new_launch_folder(root: Path, kind: str) -> Path:
    numbers = (path.name.removeprefix(f"{kind}_") for path in root.glob(f"{kind}_*"))
    folder = root / f"{kind}_{max((int(number) for number in numbers if number.isdigit()), default=0) + 1:03d}"
    folder.mkdir(parents=True)
    return folder


class Tracker:
    def __init__(self, config: LoggerConfig, settings: dict[str, Any], last_step: int) -> None:
        self._config, self._settings = config, settings
        self._root = Path(config.log_dir).expanduser()
        self.folder = new_launch_folder(self._root, "exp")
        (self.folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        self._console = Console(last_step)
        self._relays: list[Relay] = []
        self._earlier = Identity.read(self._root)
        if config.wandb_enabled:
            log_in(config.wandb)

    def continue_after(self, step: int, repeats_it: bool = False) -> None:
        """Truncates metrics.jsonl after `step`, with a copy in this launch's folder, and starts the loggers."""
        config, root = self._config, self._root
        path = root / "metrics.jsonl"
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        kept = list(takewhile(lambda line: step and _step_of(line) <= step - repeats_it, lines))
        if len(kept) < len(lines):
            copy = shutil.copy(path, self.folder / "earlier_metrics.jsonl")
            os.truncate(path, sum(map(len, kept)))
            logger.info("metrics.jsonl starts again at step %d. What it held is in %s.", step + 1 - repeats_it, copy)
        path.touch()
        if self._earlier and not step:  # so that a resume of that run finds its metrics again
            shutil.copy(root / "run.json", self.folder / "earlier_run.json")
        identity = self._earlier if step and self._earlier else Identity.new(self.folder)
        identity.save(root)
        (self.folder / FIRST_LAUNCH).write_text(identity.first_launch)
        if config.tensorboard_enabled:
            from nemo_rl.tracking.tensorboard import TensorBoard  # only a run that uses it pays for the import

            self._relays.append(Relay(TensorBoard(root / identity.first_launch / "tensorboard"), path))
        if config.wandb_enabled:
            wandb = WeightsAndBiases(config.wandb, self.folder, self._settings, identity, resumed_after=step)
            self._relays.append(Relay(wandb, path))

    def log(self, step: int, metrics: Metrics) -> None:
        with (self._root / "metrics.jsonl").open("a") as file:
            file.write(metrics_line(step, metrics))
        self._console.write(step, metrics)
        for relay in self._relays:
            relay.notify()

    def keep_samples(self, kind: Kind, step: int, samples: Iterable[LoggedSample]) -> None:
        show_samples(self.write_samples(kind, step, samples))

    def write_samples(self, kind: Kind, step: int, samples: Iterable[LoggedSample]) -> list[LoggedSample]:
        """Returns those that the console is to show."""
        rest = iter(samples)
        shown = list(islice(rest, 1 if kind == "train" else self._config.num_val_samples_to_print))
        write_samples(self.folder / file_name(kind, step), chain(shown, rest))
        return shown

    def close(self) -> None:
        for relay in self._relays:
            relay.close(run_failed=sys.exception() is not None)


def _step_of(line: bytes) -> float:
    """A line that a crash cut short counts as later than any."""
    found = re.match(rb'\{"step": (\d+),.*\}\n', line)
    return int(found[1]) if found else math.inf
