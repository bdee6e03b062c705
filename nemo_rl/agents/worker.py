"""A process that runs many episodes' agents. Each has a thread and an event loop, so one that blocks holds up none."""

import asyncio
import inspect
import os
import pdb
import pickle
import socket
import sys
import threading
from bdb import BdbQuit
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

from nemo_rl.agents import messages
from nemo_rl.agents.children import Children, current_children, track_subprocesses
from nemo_rl.agents.clients import Caller, current_caller, share_clients
from nemo_rl.agents.command import run_command
from nemo_rl.agents.messages import GRACE_SECONDS, LENGTH, Outcome, Setup, Start
from nemo_rl.config.import_paths import import_function
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.values import as_components

_ANOTHER_KEY = (
    "it called the policy with a key that is not its episode's. Episodes share the module and os.environ, so keep "
    "endpoint.api_key in neither. A client that they share must be made with no key"
)


class _RunningAgent:
    def __init__(self, start: Start, setup: Setup, folder: str) -> None:
        self._start, self._setup, self._folder = start, setup, folder
        self._children = Children()
        self._is_stopped = False
        self._cancel: Callable[[], object] = lambda: None

    def run(self) -> Outcome:
        current_children.set(self._children)
        current_caller.set(caller := Caller(self._start.endpoint))
        _own_working_folder()
        outcome = self._outcome()
        return CallFailed(_ANOTHER_KEY) if caller.used_another_key else outcome  # even if it caught the error

    def _outcome(self) -> Outcome:
        try:
            rewards = self._call()
        except BaseException as error:  # sys.exit and a cancellation too
            self._children.end(GRACE_SECONDS)
            if isinstance(error, BdbQuit):
                raise
            return error if isinstance(error, CallFailed) else CallFailed.of(_without_our_frames(error))
        if self._is_stopped:
            self._children.end(GRACE_SECONDS)
        return rewards

    def stop(self) -> None:
        self._is_stopped = True
        with suppress(RuntimeError):  # its loop has closed
            self._cancel()
        self._children.end(GRACE_SECONDS)

    def _call(self) -> dict[str, float] | None:
        config, task, endpoint = self._setup.config, self._start.task, self._start.endpoint
        if config.command:
            return run_command(config.command, task, endpoint, self._children, self._folder, self._setup.is_debugged)
        result = import_function(str(config.function))(task, endpoint, **deepcopy(config.options))
        result = asyncio.run(self._cancellable(result)) if inspect.isawaitable(result) else result
        try:
            return None if result is None else as_components(result)
        except TypeError:
            kind = "not a finite number, a mapping of them, or None"
            raise CallFailed(f"it returned {result!r:.80}, {kind}", kind) from None

    async def _cancellable(self, agent: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(agent)
        self._cancel = partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)
        if self._is_stopped:
            task.cancel()
        return await task


def _own_working_folder() -> None:
    """After this, `os.chdir` moves only this thread and what it starts."""
    try:
        os.unshare(os.CLONE_FS)
    except OSError:  # as under Docker's default seccomp profile
        os.chdir = _refuse_chdir


def _refuse_chdir(path: object) -> None:
    raise PermissionError("os.chdir would move every episode on this machine. Pass cwd=..., or run a command")


def _without_our_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith((__name__, "asyncio.")):
        frames = frames.tb_next
    return error.with_traceback(frames)


class _AgentHost:
    def __init__(self, connection: socket.socket, folder: str) -> None:
        self._connection, self._folder = connection, folder
        self._incoming = connection.makefile("rb")
        self._episodes: dict[int, _RunningAgent] = {}
        self._sending, self._debugger = threading.Lock(), threading.RLock()

    def serve(self) -> None:
        if not (setup := self._receive()):
            return
        sys.breakpointhook = self._break if setup.is_debugged else sys.breakpointhook
        try:
            if setup.config.function:
                share_clients(os.environ["OPENAI_BASE_URL"])
                import_function(setup.config.function)
        except (Exception, SystemExit) as error:
            self._send(CallFailed.of(error))
            return
        self._send(messages.Ready())
        while message := self._receive():
            if isinstance(message, Start):
                self._episodes[message.episode] = _RunningAgent(message, setup, self._folder)
                threading.Thread(target=self._run, args=[message.episode], daemon=True).start()
            elif episode := self._episodes.get(message.episode):
                threading.Thread(target=episode.stop, daemon=True).start()

    def _run(self, number: int) -> None:
        try:
            self._send(messages.Ended(number, self._episodes[number].run()))
        except BdbQuit:
            self._send(messages.QuitDebugger())
            return
        del self._episodes[number]
        with suppress(RuntimeError):  # as often as this episode has taken it
            while True:
                self._debugger.release()

    def _break(self) -> None:
        """One episode has the terminal until it ends. The others wait at their breakpoints."""
        if os.getenv("PYTHONBREAKPOINT") != "0":
            self._send(messages.AtBreakpoint())
            self._debugger.acquire()
            pdb.Pdb(nosigint=True).set_trace(sys._getframe(1))

    def _receive(self) -> Any:
        header = self._incoming.read(LENGTH.size)
        return pickle.loads(self._incoming.read(*LENGTH.unpack(header))) if header else None

    def _send(self, message: object) -> None:
        with self._sending, suppress(ConnectionError):  # the driver has ended, and so will this
            self._connection.sendall(messages.encoded(message))


def serve(connection: int, folder: str) -> None:
    os.set_inheritable(connection, False)
    track_subprocesses()
    with suppress(ConnectionError):
        _AgentHost(socket.socket(fileno=connection), folder).serve()
