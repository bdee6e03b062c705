"""The command that rank 0 runs on the Ray cluster."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import psutil

from nemo_rl.config.secrets import concealed
from nemo_rl.files import write_whole
from nemo_rl.launch.attempts import DRIVER_LOG

_ERROR_LINES = 12
_PR_SET_PDEATHSIG = 1


def search_path() -> str:
    return f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


class DriverCommand:
    def __init__(self, words: Sequence[str], ray_address: str, attempt: Path) -> None:
        self._attempt, self._signalled = attempt, set[int]()
        with (attempt / DRIVER_LOG).open("ab") as file:
            self._process = subprocess.Popen(
                words,
                env=os.environ | {"RAY_ADDRESS": ray_address, "PATH": search_path(), "NEMO_RL_JOB_DIR": str(attempt)},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
                # If it outlived a killed node, it would keep the run's folders locked against the next attempt.
                preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL)),
            )
        write_whole(attempt / "driver.pid", str(self._process.pid).encode(), durable=False)

    @property
    def status(self) -> int | None:
        status = self._process.poll()
        return 128 - status if status and status < 0 else status

    def ask_to_stop(self) -> None:
        """Signals the trainer alone, so that a script around it lives until it has saved. May be called again."""
        with contextlib.suppress(FileNotFoundError, psutil.Error):
            trainer = psutil.Process(int((self._attempt / "trainer.pid").read_text()))
            if trainer.pid not in self._signalled and psutil.Process() in trainer.parents():
                trainer.terminate()
                self._signalled.add(trainer.pid)
        if not self._signalled:
            self._signalled.add(0)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)

    def last_words(self) -> str:
        log = self._attempt / DRIVER_LOG
        lines = log.read_text(errors="replace").splitlines()[-_ERROR_LINES:]
        tail = "".join(f"\n  | {concealed(line)[:300]}" for line in lines)
        return f"The command ended with status {self.status}. Its log is {log}{tail}"
