"""A node other than rank 0: it finds the head, runs Ray, and exits with the status that it is told."""

import logging
import socket
import time
from multiprocessing import AuthenticationError
from pathlib import Path
from typing import Any

from nemo_rl.launch.exits import NODE_LOST, PAUSED, STOPPED
from nemo_rl.launch.node.link import Link
from nemo_rl.launch.node.member import POLL_SECONDS, AttemptOver, Member

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_REFUSED_SECONDS = 60  # for as long, a cached name may lead to another job's head


class Follower(Member):
    def run(self) -> AttemptOver:
        try:
            link, start = self._join()
        except AttemptOver as over:
            return over
        try:
            with self.running_ray(link.own_address, start["ray"], Path(start["attempt"])):
                link.send("ready")
                logger.info("Joined Ray as rank %d, at %s.", self.settings.rank, link.own_address)
                end = self._serve(link)
                self.keep_logs(failed=end.status not in (0, PAUSED, STOPPED))
                return end
        except AttemptOver as over:
            link.send("failed", status=over.status, error=str(over))
            return over

    def _join(self) -> tuple[Link, dict[str, Any]]:
        """Waits for the other nodes too. A head that goes away meanwhile is looked for again."""
        settings = self.settings
        logger.info("Waiting up to %d s for rank 0 at %s.", settings.start_timeout, settings.host)
        while True:
            link = self._connect()
            link.send("hello", rank=settings.rank, nodes=settings.nodes, name=settings.name)
            while not link.is_lost:
                self._end_if_signalled()
                if message := link.receive(POLL_SECONDS):
                    if message["kind"] == "exit":
                        raise AttemptOver(message["status"], message["error"])
                    return link, message

    def _connect(self) -> Link:
        settings, refused_at = self.settings, None
        while True:
            self._end_if_signalled()
            place = settings.host
            try:
                place += f":{(port := self._port())}"
                with socket.socket() as connection:
                    connection.settimeout(_CONNECT_SECONDS)
                    connection.connect((settings.host, port))  # the name is looked up each time
                    return Link(connection, is_head=False)
            except AuthenticationError:
                if refused_at is None:
                    logger.warning("%s refuses this node's token. Trying for up to %d s.", place, _REFUSED_SECONDS)
                    refused_at = time.monotonic()
                if time.monotonic() > min(refused_at + _REFUSED_SECONDS, self.gives_up_at):
                    raise self._refused(place) from None
            except (OSError, EOFError) as error:
                if time.monotonic() > self.gives_up_at:
                    cause = f"Rank 0 did not answer at {place} within {settings.start_timeout} s: {error}"
                    remedy = "See that it runs, and that --head is its address and this node may reach that port."
                    over = self._refused(place) if refused_at else AttemptOver(NODE_LOST, f"{cause}\n  {remedy}")
                    raise over from None
            time.sleep(1 if refused_at else POLL_SECONDS)

    def _refused(self, place: str) -> AttemptOver:
        remedy = "Give every node the same RAY_AUTH_TOKEN, and see that no other job has that port."
        return AttemptOver(2, f"{place} refused the token of {self.settings.name}.\n  {remedy}")

    def _port(self) -> int:
        if not (attempt := self.settings.slurm_attempt):
            return self.settings.port
        # Listing sees another node's new file at once, while NFS remembers a failed look-up for up to a minute.
        if "port" not in {path.name for path in attempt.iterdir()}:
            raise FileNotFoundError(f"it has not written {attempt / 'port'}")
        return int((attempt / "port").read_text())

    def _end_if_signalled(self) -> None:
        if self.was_signalled:
            raise AttemptOver(STOPPED)

    def _serve(self, link: Link) -> AttemptOver:
        has_asked, fault = False, None
        while not link.is_lost:
            message = link.receive(POLL_SECONDS)
            if message and message["kind"] == "exit":
                return AttemptOver(message["status"], message["error"])
            if self.was_signalled and not has_asked:
                logger.info("Got a signal: rank 0 is asked to save and exit.")
                link.send("stop")
                has_asked = True
            if not fault and (fault := self.ray_fault()):
                link.send("failed", status=NODE_LOST, error=fault)
            if message:
                link.send("alive")
        return AttemptOver(NODE_LOST, f"Lost rank 0 at {self.settings.host}.")
