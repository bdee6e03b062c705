"""Whole commands with `cluster.in_process`, each in a fork of a process that has already done the imports."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from nemo_rl.cli.main import main
from nemo_rl.generation import replica
from tests.support.recipes import SHORT, TINY, read_metrics

multiprocessing.set_forkserver_preload(["tests.support.warm"])


def _command(arguments, engine, prepare, folder):
    torch.set_num_threads(1)
    # A sweep forks. torch then makes its pool again at the first use, and two threads must not both be the first.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    if engine:
        replica.ENGINES = dict.fromkeys(replica.ENGINES, f"tests.support.{engine}")
    if prepare:
        prepare()
    with (folder / "out").open("w") as sys.stdout, (folder / "err").open("w") as sys.stderr:
        try:
            main([*arguments, "cluster.in_process=true"] if arguments[0] in ("train", "eval") else arguments)
        finally:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


def run(*arguments, engine=None, status=0, prepare=None):
    """`nemo-rl ARGUMENTS`, with an engine of faults.py if one is named. Its process calls `prepare` first."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("forkserver")
        process = context.Process(target=_command, args=(arguments, engine, prepare, Path(folder)))
        process.start()
        process.join(600)
        process.kill()
        output, errors = ((Path(folder) / name).read_text() for name in ("out", "err"))
    assert status in (None, process.exitcode), output + errors
    return subprocess.CompletedProcess(arguments, process.exitcode, output, errors)


def training(log_dir, *overrides, recipe=TINY):
    return ["train", "--config", recipe, f"logger.log_dir={log_dir}", "logger.monitor_gpus=false", *overrides]


def train(log_dir, *overrides, recipe=TINY, engine=None):
    """The metrics of a short run."""
    run(*training(log_dir, *SHORT, *overrides, recipe=recipe), engine=engine)
    return read_metrics(log_dir)


def failure(log_dir, *overrides, recipe=TINY, engine=None, status=1):
    return run(*training(log_dir, *SHORT, *overrides, recipe=recipe), engine=engine, status=status).stderr
