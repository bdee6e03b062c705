"""Rank 0's wait for the other nodes, which may come in any order, go away and come back."""

import contextlib
import queue
import socket
import threading
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from typing import Any

from nemo_rl.errors import first_of
from nemo_rl.launch.exits import NODE_LOST
from nemo_rl.launch.node.link import SILENCE_SECONDS, Link
from nemo_rl.launch.node.member import POLL_SECONDS, AttemptOver, NodeSettings


@dataclass
class Peer:
    name: str
    link: Link
    said: str = "hello"  # the kind of its last answer


class Gathering:
    def __init__(self, settings: NodeSettings, listener: socket.socket, peers: dict[int, Peer]) -> None:
        self._settings, self._listener, self._peers = settings, listener, peers
        self._arrivals: queue.SimpleQueue[tuple[Link, dict[str, Any]]] = queue.SimpleQueue()
        self._refused: set[str] = set()
        listener.settimeout(POLL_SECONDS)

    def is_complete(self) -> bool:
        """Takes in whoever has come, and waits a moment."""
        with contextlib.suppress(TimeoutError, ConnectionError):
            threading.Thread(target=self._greet, args=self._listener.accept(), daemon=True).start()
        for rank, peer in list(self._peers.items()):
            if peer.link.receive() or peer.link.is_lost:
                del self._peers[rank]
        while not self._arrivals.empty():
            self._admit(*self._arrivals.get())
        return len(self._peers) == self._settings.nodes - 1

    def _greet(self, connection: socket.socket, address: tuple[str, int]) -> None:
        """In a thread, so that a caller which says nothing, such as a port scan, holds up no node."""
        try:
            link = Link(connection, is_head=True)
        except AuthenticationError:
            self._refused.add(address[0])
        except (OSError, EOFError):
            pass
        else:
            if hello := link.receive(SILENCE_SECONDS):
                self._arrivals.put((link, hello))

    def _admit(self, link: Link, hello: dict[str, Any]) -> None:
        rank, name, nodes = hello["rank"], hello["name"], self._settings.nodes
        if hello["nodes"] != nodes:
            error = f"{name} has --nodes={hello['nodes']}, and rank 0 has --nodes={nodes}.\n  Give all the same number."
            link.send("exit", status=2, error=error)
            raise AttemptOver(2, error)
        if earlier := self._peers.get(rank):  # it may have vanished a moment ago, and this be its replacement
            error = f"{name} has come as rank {rank} too, in place of {earlier.name}.\n  Give each node its own --rank."
            earlier.link.send("exit", status=2, error=error)
        self._peers[rank] = Peer(name, link)

    def failure(self) -> AttemptOver:
        missing = [rank for rank in range(1, self._settings.nodes) if rank not in self._peers]
        cause = f"Rank {first_of(missing, 16).replace(';', ',')} did not join within {self._settings.start_timeout} s."
        if refused := sorted(self._refused.copy()):
            remedy = "Give every node the same RAY_AUTH_TOKEN."
            return AttemptOver(2, f"{cause} The token of {first_of(refused, 4)} was refused.\n  {remedy}")
        return AttemptOver(
            NODE_LOST, f"{cause}\n  See that every node runs and reaches --head, or raise --start-timeout."
        )
