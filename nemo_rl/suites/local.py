"""Running a suite's scripts on this machine, one after another."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from nemo_rl.errors import UserError
from nemo_rl.suites.manifest import OUTPUT
from nemo_rl.suites.revision import Revision
from nemo_rl.suites.scripts import Script
from nemo_rl.suites.verdict import SuiteVerdict

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 30


def require_one_node(scripts: Sequence[Script]) -> None:
    several = [script.name for script in scripts if script.nodes > 1]
    if several and not os.environ.get("RAY_ADDRESS"):
        raise UserError(
            f"This machine is one node, and these need more: {', '.join(several)}.\n"
            "  Add --submit, set RAY_ADDRESS to a running cluster, or choose others, as with --only '*-1n0g-*'."
        )


def run_script(root: Path, script: Script, folder: Path, overrides: Sequence[str]) -> None:
    """Runs the script as a chain of jobs would: up to `script.runs` times, while each run gets further."""
    logger.info("Running %s. Its output is in %s.", script.name, folder / OUTPUT)
    Revision.of(root).write(folder)  # the checkout may have moved while the scripts before this one ran
    env = {"EXP_NAME": script.name, "EXP_DIR": str(folder), "UV_PROJECT_ENVIRONMENT": sys.prefix, "UV_NO_SYNC": "1"}
    steps = 0
    with (folder / OUTPUT).open("a", buffering=1) as output:
        for _ in range(script.runs):
            run_within(["bash", str(script.path), *overrides], os.environ | env, script.minutes * 60, output)
            verdict = SuiteVerdict.read(folder)
            if not verdict or verdict.final or verdict.steps <= steps:
                break
            steps = verdict.steps


def run_within(command: Sequence[str], environment: dict[str, str], seconds: float, output: TextIO) -> None:
    """Runs a command with a time limit. The limit, Ctrl-C and a `kill` each end the command's children too."""
    earlier = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, signal.SIGHUP)}
    process = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        print(f"It ran past its time limit of {seconds / 60:g} min, and is stopped.", file=output, flush=True)
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for number, handler in earlier.items():
            signal.signal(number, handler)
