import contextlib
import signal
import subprocess
import time
from pathlib import Path

import psutil

from tests.support.recipes import HUNG_AFTER_S, environment


@contextlib.contextmanager
def running(arguments):
    process = psutil.Popen(
        arguments,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=environment(),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for own in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    own.kill()


def wait_until(condition, process=None, seconds=HUNG_AFTER_S):
    """What `condition` returns, once that is true. `process` must stay alive meanwhile."""
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if result := condition():
            return result
        assert process is None or process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(min(1, 0.05 + 20 * (time.monotonic() - asked)))  # a dear question is asked less often


def has_logged(log_dir):
    path = Path(log_dir) / "metrics.jsonl"
    return lambda: path.exists() and path.stat().st_size


def writers_of(log_name, processes):
    """A worker, and whatever it started, have its log as their output."""
    writers = []
    for own in processes:
        with contextlib.suppress(OSError):  # it has ended since
            writers += [own] * (Path(f"/proc/{own.pid}/fd/1").readlink().name == log_name)
    return writers


def survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=3)
    return [own.cmdline() for own in alive if own.status() != psutil.STATUS_ZOMBIE]
