"""How a sender and an engine worker tell each other that a bucket is ready, or has been read: a byte over TCP.

The system closes a dead process's socket, so the other end learns of a death at once.
"""

import contextlib
import secrets
import socket
from dataclasses import dataclass

from nemo_rl.errors import RunError

_GREETING_SECONDS = 10


@dataclass(frozen=True)
class SignalAddress:
    host: str
    port: int
    token: bytes  # by which the sender tells its worker from a stray connection

    def connect(self) -> "Signals":
        connection = socket.create_connection((self.host, self.port))
        connection.sendall(self.token)
        return Signals(connection)


class SignalListener:
    def __init__(self, host: str) -> None:
        self._socket = socket.create_server((host, 0))
        self.address = SignalAddress(host, self._socket.getsockname()[1], secrets.token_bytes(16))

    def accept(self) -> "Signals":
        with self._socket:
            while True:
                connection, _ = self._socket.accept()
                connection.settimeout(_GREETING_SECONDS)
                with contextlib.suppress(OSError):
                    if connection.recv(len(self.address.token), socket.MSG_WAITALL) == self.address.token:
                        connection.settimeout(None)
                        return Signals(connection)
                connection.close()

    def abort(self) -> None:
        """Ends a wait in another thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class Signals:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection

    def __del__(self) -> None:
        self._connection.close()

    def give(self) -> None:
        with contextlib.suppress(OSError):  # whoever waits next finds the other end gone
            self._connection.sendall(b"\1")

    def wait(self) -> None:
        with contextlib.suppress(OSError):
            if self._connection.recv(1):
                return
        raise RunError("the other end of the refit is gone.")

    def abort(self) -> None:
        """Ends a wait in another thread."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
