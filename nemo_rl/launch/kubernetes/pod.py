"""A pod's first process. It runs `nemo-rl node`, and runs it again whenever the gang starts again.

Kubernetes replaces only the pod that went. The others stay, so they keep their GPUs and need not queue.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from nemo_rl.launch.attempts import attempts_of
from nemo_rl.launch.exits import NODE_LOST, RETRIED, STOPPED

KILLED = 128 + signal.SIGKILL
# A line in rank 0's log, by which a machine without the volume learns the run's status.
REPORT = re.compile(r"nemo-rl-status: (\{.*\})\n")
# The last line of a rank 0 that failed, since Kubernetes keeps only the end of a log in the pod's state.
FAILURE = re.compile(r"nemo-rl-failure: (.*)\n")
_POLL_SECONDS, _REPORT_SECONDS = 0.2, 10
_HEAD_START_SECONDS = 30


class PodSupervisor:
    def __init__(self, logs: Path, job: str, rank: int, log_dir: Path | None) -> None:
        self._logs, self._job, self._rank, self._log_dir = logs, job, rank, log_dir
        self._is_leaving, self._reported = False, ""
        signal.signal(signal.SIGTERM, self._note_signal)

    def _note_signal(self, *_: object) -> None:
        self._is_leaving = True

    def run(self, command: list[str], requeues: int) -> int:
        losses, saves, earlier = 0, self._saves(), attempts_of(self._logs, self._job)
        while (status := self._attempt(command)) in RETRIED and not self._is_leaving:
            # An eviction that left no time to save looks like a loss, so only losses with no progress between count.
            if self._saves() > saves:
                losses, saves = 0, self._saves()
            losses += status == NODE_LOST
            if losses > requeues:
                _say(
                    f"A node was lost or missing {losses} time(s) with no new checkpoint, and --requeues is {requeues}."
                )
                break
            _say("The gang starts again, and resumes from its last checkpoint.")
        if not self._rank and status not in (0, *RETRIED):
            for attempt in attempts_of(self._logs, self._job)[len(earlier) :][-1:]:
                with contextlib.suppress(OSError):
                    error = (attempt / "error").read_text(errors="replace")
                    _say(f"nemo-rl-failure: {_summary(error)}")
        if self._rank and status not in (0, KILLED):
            # The first pod to fail has the others deleted. It should be rank 0, whose log says most.
            until = time.monotonic() + _HEAD_START_SECONDS
            while time.monotonic() < until and not self._is_leaving:
                time.sleep(_POLL_SECONDS)
        return STOPPED if status and self._is_leaving else status

    def _saves(self) -> int:
        return sum((attempt / "saved").exists() for attempt in attempts_of(self._logs, self._job))

    def _attempt(self, command: list[str]) -> int:
        node, was_told, reported_at = subprocess.Popen(command), False, 0.0
        while (status := _reaped(node.pid)) is None:
            if self._is_leaving and not was_told:
                os.kill(node.pid, signal.SIGTERM)
                was_told = True
            if time.monotonic() - reported_at > _REPORT_SECONDS:
                self._report()
                reported_at = time.monotonic()
            time.sleep(_POLL_SECONDS)
        node.returncode = status
        self._report()
        return status

    def _report(self) -> None:
        if self._rank or not self._log_dir:
            return
        files = {"status": self._log_dir / "status.json"}
        files |= {attempt.name: attempt / "error" for attempt in attempts_of(self._logs, self._job)}
        texts = {}
        for name, file in files.items():
            with contextlib.suppress(OSError):
                texts[name] = file.read_text(errors="replace")
        if texts and (report := json.dumps(texts)) != self._reported:
            self._reported = report
            _say(f"nemo-rl-status: {report}")


def _summary(error: str) -> str:
    """An error's start says most, unless it only quotes the end of a log."""
    quoted = re.findall(r"(?m)^  \| (\S.*)", error) if error.startswith("The command ended") else []
    return textwrap.shorten(quoted[-1] if quoted else error, 200, placeholder=" ...")


def without_reports(log: str) -> str:
    return FAILURE.sub("", REPORT.sub("", log))


def _reaped(awaited: int) -> int | None:
    """The process's status, once it has ended. The orphans of the whole pod end here too."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == awaited:
            status = os.waitstatus_to_exitcode(ended[1])
            return 128 - status if status < 0 else status
    return None


def _say(line: str) -> None:
    os.write(sys.stdout.fileno(), f"{line}\n".encode())  # in one piece, as the node writes here too


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--job", required=True)
    parser.add_argument("--requeues", type=int, required=True)
    parser.add_argument("--report", type=Path, help="the log folder whose status is printed")
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()
    supervisor = PodSupervisor(given.logs, given.job, int(os.environ["NEMO_RL_RANK"]), given.report)
    sys.exit(supervisor.run(given.command, given.requeues))
