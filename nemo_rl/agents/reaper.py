"""The parent of an agents' worker. It adopts whatever they leave behind, and ends it all when the driver ends.

It runs none of the user's code, so nothing that an agent does can keep it from that.
"""

import ctypes
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from tempfile import mkdtemp

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_AWAITED = {signal.SIGTERM, signal.SIGCHLD}
_GRACE_SECONDS = 2


def main(driver: int, connection: int) -> None:
    prctl = ctypes.CDLL(None).prctl
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != driver:  # it was killed while this process started
        return
    folder = mkdtemp(prefix="nemo-rl-agents-")
    if not (worker := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        from nemo_rl.agents.worker import serve

        serve(connection, folder)
        os._exit(0)  # without waiting for the agents' threads
    os.close(connection)
    status = _wait_for(worker)
    end_processes(lambda: psutil.Process().children(recursive=True), _GRACE_SECONDS)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    shutil.rmtree(folder, ignore_errors=True)
    sys.exit(status if status >= 0 else 128 - status)


def _wait_for(worker: int) -> int:
    """Returns the worker's exit code, or 0 when told to end."""
    while signal.sigwait(_AWAITED) == signal.SIGCHLD:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return os.waitstatus_to_exitcode(ended[1])
    return 0


def end_processes(find: Callable[[], list[psutil.Process]], grace_seconds: float) -> None:
    """Asks them to end, and kills those that have not, along with any that they start meanwhile."""
    deadline = time.monotonic() + grace_seconds
    running = _signalled(find(), signal.SIGTERM)
    while running:
        time.sleep(0.02)
        if time.monotonic() < deadline and (running := _signalled(running, 0)):
            continue
        running = _signalled(list({*running, *find()}), signal.SIGKILL)
        deadline = 0


def _signalled(processes: list[psutil.Process], number: int) -> list[psutil.Process]:
    running = []
    for process in processes:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.send_signal(number)
                running.append(process)
    return running
