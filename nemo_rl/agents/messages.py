"""What the driver and an agents' worker tell each other."""

import pickle
import struct
from dataclasses import dataclass

from nemo_rl.agents.endpoint.server import Endpoint
from nemo_rl.agents.task import Task
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.errors import CallFailed

LENGTH = struct.Struct("!Q")  # of the pickle that follows
GRACE_SECONDS = 5  # for an agent that is stopped to clean up

Outcome = dict[str, float] | CallFailed | None  # the agent's rewards by name, if it gave any


@dataclass(frozen=True)
class Setup:
    config: EnvConfig
    is_debugged: bool


@dataclass(frozen=True)
class Start:
    episode: int
    task: Task
    endpoint: Endpoint


@dataclass(frozen=True)
class Stop:
    episode: int


@dataclass(frozen=True)
class Ended:
    episode: int
    outcome: Outcome


class Ready:
    """The agent's function has been imported."""


class AtBreakpoint:
    """No time limit applies any more."""


class QuitDebugger:
    """The run ends."""


def encoded(message: object) -> bytes:
    payload = pickle.dumps(message)
    return LENGTH.pack(len(payload)) + payload
