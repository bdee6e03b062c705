"""The processes that one episode has started, among those of the others in its worker."""

import os
import subprocess
import uuid
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import psutil

from nemo_rl.agents.reaper import end_processes

_MARK = "NEMO_RL_EPISODE"
_ENV = 10  # the place of `env` among Popen's parameters


class Children:
    def __init__(self) -> None:
        self.mark = uuid.uuid4().hex
        self.started: list[psutil.Process] = []

    def end(self, grace_seconds: float) -> None:
        if self.started:
            end_processes(self._find, grace_seconds)

    def _find(self) -> list[psutil.Process]:
        """One whose parent has ended is now the reaper's child, and is known by the variable that it inherited."""
        roots = [process for process in self.started if process.is_running()]
        for orphan in psutil.Process(os.getppid()).children():
            with suppress(psutil.Error):
                roots += [orphan] * (orphan.environ().get(_MARK) == self.mark)
        found = list(roots)
        for root in roots:
            with suppress(psutil.Error):
                found += root.children(recursive=True)
        return found


current_children = ContextVar[Children | None]("children", default=None)


def track_subprocesses() -> None:
    """Notes every process that `subprocess` or asyncio starts from now on as the current episode's."""
    start = subprocess.Popen.__init__

    def start_and_note(popen: Any, *arguments: Any, **options: Any) -> None:
        if (children := current_children.get()) and len(arguments) <= _ENV:
            given = options.get("env")
            options["env"] = {**(os.environ if given is None else given), _MARK: children.mark}
        start(popen, *arguments, **options)
        if children:
            with suppress(psutil.Error):
                children.started.append(psutil.Process(popen.pid))

    subprocess.Popen.__init__ = start_and_note  # type: ignore[assignment,method-assign]
