"""`train --multirun`: a sweep's runs, one after another.

Each run is a fork of this process. It shares no state with the others, and yet torch is imported only once.
"""

import contextlib
import ctypes
import gc
import importlib
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence

import psutil
import typer
import yaml

from nemo_rl.algorithms.deadline import SIGNALS, SWEEP_START
from nemo_rl.cli.options import checked_recipe
from nemo_rl.config import Config
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.errors import RunError, UserError
from nemo_rl.launch.sweep import points_of
from nemo_rl.launch.sweep_results import SweepRun, report
from nemo_rl.tracking.phases import phase
from nemo_rl.tracking.samples import launch_folders
from nemo_rl.tracking.status import FAILED, FINISHED, PAUSED, read_status

logger = logging.getLogger(__name__)

_INTERRUPTED = "interrupted"
_CTRL_C = 128 + signal.SIGINT  # an exit status
_PR_SET_PDEATHSIG = 1


def run_sweep(recipe: str, overrides: Sequence[str], check: Callable[[Config], None]) -> None:
    runs = []
    with phase("checking every run of the sweep"):
        for point in points_of(recipe, overrides):
            checked = checked_recipe(recipe, point.overrides).diagnosis.recipe
            assert checked
            runs.append(SweepRun(point, checked.config))
            with checked.locating():
                check(checked.config)
    with phase("importing torch and Ray"):
        _import_for(runs)

    os.environ[SWEEP_START] = str(psutil.Process().create_time())
    launcher = _Launcher(recipe)
    for number, run in enumerate(runs, start=1):
        logger.info("\nRun %d of %d: %s", number, len(runs), " ".join(run.point.swept) or "nothing is swept")
        if _finished_without_saving(run):
            logger.info("Nothing to do: it has finished with these settings, in %s.", run.log_dir)
            run.state = FINISHED
            run.read_steps()
        else:
            launcher.train(run)
        if launcher.signal or run.state == PAUSED:
            break

    logger.info("\n%s", report(runs, recipe))
    if any(run.state not in (FINISHED, FAILED) for run in runs):
        logger.info("The sweep has stopped early. The same command resumes it.")
    if launcher.signal and (launcher.signal == signal.SIGINT or any(run.state == _INTERRUPTED for run in runs)):
        raise typer.Exit(128 + launcher.signal)
    if failed := [run.point.label or "the only one" for run in runs if run.state == FAILED]:
        raise RunError(f"{len(failed)} of {len(runs)} runs failed, with the errors above: {'; '.join(failed)}")


def _import_for(runs: Sequence[SweepRun]) -> None:
    for run in runs:
        restrict_connections(run.config.cluster)
    importlib.import_module("nemo_rl.algorithms.train")
    if all(run.config.cluster.in_process for run in runs):  # the workers' imports are then the driver's too
        from nemo_rl.policy.compat.imports import import_megatron

        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # as in any CPU rank
        import_megatron()
        for name in ("nemo_rl.policy.checkpoint", "nemo_rl.generation.embedded.engine", "transformers.modeling_utils"):
            importlib.import_module(name)
    gc.freeze()


def _finished_without_saving(run: SweepRun) -> bool:
    """A run with checkpoints finds out for itself that it has finished. Any other would start again."""
    with contextlib.suppress(UserError, OSError, yaml.YAMLError):  # a run that starts again replaces damaged files
        status = read_status(run.log_dir)
        launches = launch_folders(run.log_dir)
        if status and status.phase == FINISHED and launches and not run.config.checkpointing.enabled:
            settings = yaml.safe_load((launches[-1] / "config.yaml").read_bytes())
            settings["checkpointing"].pop("branched_from", None)
            return bool(settings == run.config.settings())
    return False


class _Launcher:
    """Passes each signal on to the run, which ends as it would alone. The sweep then stops."""

    def __init__(self, recipe: str) -> None:
        self.signal: int | None = None
        self._recipe = recipe
        self._pid: int | None = None
        numbers = (number for number in (signal.SIGINT, *SIGNALS) if signal.getsignal(number) != signal.SIG_IGN)
        self._handlers = {number: signal.signal(number, self._pass_on) for number in numbers}

    def train(self, run: SweepRun) -> None:
        process = multiprocessing.get_context("fork").Process(target=self._in_the_fork, args=[run])
        process.start()
        self._pid = process.pid
        process.join()
        self._pid = None
        if process.exitcode == _CTRL_C:
            self.signal = signal.SIGINT
        run.state = _INTERRUPTED if self.signal and process.exitcode not in (1, 2) else FAILED
        if (process.exitcode or 0) < 0 and not self.signal:
            logger.warning("The run was killed by %s.", signal.Signals(-(process.exitcode or 0)).name)
        try:
            status = read_status(run.log_dir)
            if status and status.pid == process.pid:  # otherwise the folder holds only an earlier launch's files
                run.state = status.phase if process.exitcode == 0 else run.state
                run.read_steps()
        except UserError as error:
            logger.warning("%s", error)

    def _pass_on(self, number: int, _: object) -> None:
        self.signal = self.signal or number
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _in_the_fork(self, run: SweepRun) -> None:
        from nemo_rl.cli.main import main

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a sweep that is killed leaves no run behind
        try:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
            main(["train", "--config", self._recipe, "--", *run.point.overrides])
        except KeyboardInterrupt:  # a terminal's Ctrl-C comes twice: directly, and through the sweep
            sys.exit(_CTRL_C)
