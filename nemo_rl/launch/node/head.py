"""Rank 0: it gathers the nodes, starts Ray, runs the command, and gives every node the same exit status."""

import contextlib
import itertools
import logging
import math
import socket
import time
from collections.abc import Callable

from nemo_rl.errors import first_of
from nemo_rl.files import write_whole
from nemo_rl.launch.attempts import DRIVER_LOG, LogTail, attempts_of, new_attempt, status_of
from nemo_rl.launch.exits import NODE_LOST, PAUSED, RETRIED, STOPPED
from nemo_rl.launch.node.command import DriverCommand
from nemo_rl.launch.node.gathering import Gathering, Peer
from nemo_rl.launch.node.link import SILENCE_SECONDS
from nemo_rl.launch.node.member import POLL_SECONDS, AttemptOver, Member, NodeSettings
from nemo_rl.tracking.status import AGAIN, FINISHED, note_first_error

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 40  # for the run to notice a lost node, and to finish a save


class Head(Member):
    def __init__(self, settings: NodeSettings) -> None:
        super().__init__(settings)
        self._attempt = settings.slurm_attempt or new_attempt(settings.folder, settings.job)
        self._log = LogTail(self._attempt / DRIVER_LOG)
        self._peers: dict[int, Peer] = {}
        self._lost: dict[str, AttemptOver] = {}  # by the node's name

    def run(self) -> AttemptOver:
        with contextlib.ExitStack() as closing:
            try:
                ray = closing.enter_context(self.running_ray(self._gather(), None, self._attempt))
                self._start_others(ray.cluster_address)
                end = self._run_command(ray.cluster_address)
            except AttemptOver as over:
                end = over
            if str(end):
                note_first_error(self._attempt, str(end))
            if end.status == NODE_LOST and self._lost:
                self._write("lost", " ".join(self._lost))
            self._write("status", end.status)
            for peer in self._peers.values():
                peer.link.send("exit", status=end.status, error=str(end))
            self.keep_logs(failed=end.status not in (0, PAUSED, STOPPED))
        return end

    def _gather(self) -> str:
        """Returns this node's address, as the others reach it."""
        settings = self.settings
        if settings.nodes == 1:
            return "127.0.0.1"
        try:
            listener = socket.create_server(
                ("", 0 if settings.slurm_attempt else settings.port), backlog=settings.nodes
            )
        except OSError as error:
            remedy = "End what has the port, or give every node another, as in --head HOST:PORT."
            raise AttemptOver(
                2, f"Rank 0 cannot listen on port {settings.port}: {error.strerror}\n  {remedy}"
            ) from None
        with listener:
            self._write("port", port := listener.getsockname()[1])
            logger.info(
                "Waiting up to %d s for %d node(s) on port %d.", settings.start_timeout, settings.nodes - 1, port
            )
            gathering = Gathering(settings, listener, self._peers)
            while not gathering.is_complete():
                if self.was_signalled:
                    raise AttemptOver(STOPPED)
                if time.monotonic() > self.gives_up_at:
                    raise gathering.failure()
        return min((peer.link.own_address for peer in self._peers.values()), key=lambda own: own.startswith("127."))

    def _start_others(self, ray_address: str) -> None:
        self._ask_all("start", "ready", self.settings.start_timeout, ray=ray_address, attempt=str(self._attempt))
        if self._lost:
            raise next(iter(self._lost.values()))
        if self.was_signalled:
            raise AttemptOver(STOPPED)
        logger.info("Ray runs on %d node(s). The logs are in %s.", self.settings.nodes, self._attempt)

    def _run_command(self, ray_address: str) -> AttemptOver:
        settings = self.settings
        end_time = time.time() + 60 * (settings.minutes or math.inf)
        if not settings.slurm_attempt:
            self._write("end_time", int(end_time) if settings.minutes else "none")
        command = DriverCommand(settings.command, ray_address, self._attempt)

        def has_ended() -> bool:
            if command.status is None and (self.was_signalled or self._lost or time.time() > end_time):
                command.ask_to_stop()
            return command.status is not None

        self._wait(lambda: has_ended() or bool(self._lost) or time.time() > end_time)
        is_late = command.status is None and not self._lost
        self._wait(has_ended, _GRACE_SECONDS)
        self._ask_all("roll call", "alive", SILENCE_SECONDS)  # a failed command may be the first sign of a lost node
        self._show_log(to_the_end=True)
        return self._outcome(command, is_late)

    def _outcome(self, command: DriverCommand, is_late: bool) -> AttemptOver:
        status = command.status
        if status == 0 and (self._attempt / FINISHED).exists():
            return AttemptOver(0)
        if self._lost:
            return next(iter(self._lost.values()))
        if self.was_signalled and status != 2:
            return AttemptOver(STOPPED)
        has_saved = (self._attempt / "saved").exists()
        if has_saved and (status == 0 or is_late) and self._runs_so_far() < self.settings.runs:
            return AttemptOver(PAUSED)
        if is_late and not (has_saved and status == 0):
            cause = f"The command was still running at its time limit of {self.settings.minutes} min."
            return AttemptOver(
                1, f"{cause}\n  Raise --time, or set checkpointing.enabled so that the run saves before it."
            )
        if not status:
            return AttemptOver(0)
        note_first_error(self._attempt, command.last_words())
        is_shown = not self.settings.slurm_attempt
        if (self._attempt / AGAIN).exists():
            return AttemptOver(NODE_LOST, command.last_words(), is_shown)
        is_misleading = status in RETRIED and not self.settings.slurm_attempt
        error = (self._attempt / "error").read_text(errors="replace").rstrip()
        return AttemptOver(1 if is_misleading else status, error, is_shown)

    def _runs_so_far(self) -> int:
        """This one, and those that paused since the job last ended for good."""
        earlier = map(status_of, reversed(attempts_of(self.settings.folder, self.settings.job)))
        return 1 + list(itertools.takewhile(lambda status: status in (*RETRIED, None), earlier)).count(PAUSED)

    def _ask_all(self, kind: str, answer: str, seconds: int, **values: object) -> None:
        def silent() -> list[str]:
            return [peer.name for peer in self._peers.values() if peer.said != answer and peer.name not in self._lost]

        for peer in self._peers.values():
            peer.link.send(kind, **values)
        self._wait(lambda: not silent(), seconds)
        for name in (names := silent()):
            self._lose(name, NODE_LOST, f"{first_of(names, 8)} did not answer within {seconds} s.")

    def _wait(self, is_over: Callable[[], bool], seconds: float = math.inf) -> None:
        until = time.monotonic() + seconds
        while True:
            self._listen()
            if is_over() or time.monotonic() > until:
                return
            self._show_log()
            time.sleep(POLL_SECONDS)

    def _listen(self) -> None:
        for rank, peer in self._peers.items():
            while message := peer.link.receive():
                if message["kind"] == "failed":
                    self._lose(peer.name, message["status"], message["error"])
                elif message["kind"] == "stop":
                    self.was_signalled = True
                else:
                    peer.said = message["kind"]
            if peer.link.is_lost:
                self._lose(peer.name, NODE_LOST, f"Lost rank {rank}, {peer.name}.")
        if fault := self.ray_fault():
            self._lose(self.settings.name, NODE_LOST, fault)

    def _lose(self, name: str, status: int, error: str) -> None:
        if name not in self._lost:
            self._lost[name] = AttemptOver(status, error)
            note_first_error(self._attempt, error)

    def _show_log(self, to_the_end: bool = False) -> None:
        if not self.settings.slurm_attempt:
            self._log.show(to_the_end)

    def _write(self, name: str, value: object) -> None:
        write_whole(self._attempt / name, str(value).encode(), durable=False)
