"""The connection between rank 0 and another node. It proves that both have the token, and ends when either dies.

Rank 0 listens only until every node has come, so a node of the next attempt cannot meet one of the last.
"""

import contextlib
import json
import os
import socket
import struct
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

SILENCE_SECONDS = 40  # after which a machine that has vanished counts as lost
_ANSWER_SECONDS = 20


class Link:
    def __init__(self, connected: socket.socket, is_head: bool) -> None:
        """Raises AuthenticationError if the tokens differ, and OSError or EOFError if the other end goes away."""
        self.own_address, self.is_lost = str(connected.getsockname()[0]), False
        connected.settimeout(None)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _ANSWER_SECONDS, 0))
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in [(socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 6)]:
            connected.setsockopt(socket.IPPROTO_TCP, option, value)
        connected.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS
        )  # if data is in flight
        self._connection: Connection[Any, Any] = Connection(connected.detach())
        steps = (deliver_challenge, answer_challenge)
        for step in steps if is_head else reversed(steps):
            step(self._connection, os.fsencode(os.environ["RAY_AUTH_TOKEN"]))

    def send(self, kind: str, **values: object) -> None:
        with contextlib.suppress(OSError):  # `receive` finds the loss, after what the other end said last
            self._connection.send_bytes(json.dumps({"kind": kind, **values}).encode())

    def receive(self, seconds: float = 0) -> dict[str, Any] | None:
        try:
            if not self.is_lost and self._connection.poll(seconds):
                return dict(json.loads(self._connection.recv_bytes()))
        except (OSError, EOFError):
            self.is_lost = True
        return None
