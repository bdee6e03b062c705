"""Real OpenEnv servers on loopback, each in a thread, which count their open sessions."""

import os
import socket
import threading
import time
from contextlib import contextmanager
from typing import Literal

os.environ.update(GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    text: str


class Run(Action):
    code: str
    timeout: int = 3


class Pick(Action):
    number: int


class Move(Action):
    piece: Literal["rook", "pawn"]
    squares: int


class Guess(Action):
    guess: int


class Hint(Observation):
    hint: str


class Heard(Observation):
    text: str


class Server:
    def __init__(self, action=Say, sessions=4, environment=None, port=0):
        self.resets, self.actions, self.open = [], [], set()
        self.release = threading.Event()
        factory = lambda: (environment or Echo)(self)  # noqa: E731
        self.app = create_fastapi_app(factory, action, Observation, max_concurrent_envs=sessions)
        self.listener = socket.create_server(("127.0.0.1", port))
        self.port = self.listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.uvicorn = uvicorn.Server(uvicorn.Config(self.app, log_level="critical"))
        self.thread = threading.Thread(target=self.uvicorn.run, args=[[self.listener]])

    def stop(self):
        self.release.set()
        self.uvicorn.should_exit = True
        self.thread.join()


@contextmanager
def running(**settings):
    """On leaving, every session must have been closed by its client."""
    server = Server(**settings)
    server.thread.start()
    try:
        yield server
        server.release.set()
        deadline = time.monotonic() + 60
        while server.open:
            assert time.monotonic() < deadline, "a session was left open"
            time.sleep(0.01)
    finally:
        server.stop()


class Echo(Environment):
    """Pays 0.25 a step, and obeys the words `end`, `raise` and `hang`."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, server):
        super().__init__()
        self.server = server
        self.steps = 0

    def reset(self, seed=None, **arguments):
        self.server.open.add(self)
        self.server.resets.append({"seed": seed} | arguments)
        return Heard(text="Speak.", metadata={"secret": 7})

    def step(self, action):
        self.server.actions.append(said := action.model_dump(exclude_unset=True))
        self.steps += 1
        if said.get("text") == "raise":
            raise KeyError("no such square")
        if said.get("text") == "hang":
            self.server.release.wait()
        return Heard(text=f"Step {self.steps}.", reward=0.25, done=said.get("text") == "end")

    def close(self):
        self.server.open.discard(self)

    @property
    def state(self):
        return State()


class Hinting(Echo):
    """Pays 1 for any guess."""

    def reset(self, seed=None):
        super().reset(seed)
        return Hint(hint="Guess.")

    def step(self, action):
        super().step(action)
        return Hint(hint="Higher.", reward=1)


class Counter(MCPEnvironment):
    """Its tool adds to a total, and a total of 5 wins."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    ACTION = CallToolAction
    state = State()

    def __init__(self, server):
        self.server = server
        self.total = 0
        tools = FastMCP("counter")

        @tools.tool
        def add(amount: int) -> str:
            """Adds to the total."""
            self.total += amount
            return f"Now {self.total}."

        super().__init__(tools)

    def reset(self, seed=None):
        self.server.open.add(self)
        return Observation(metadata={"status": "ready"})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if isinstance(observation, CallToolObservation) and self.total == 5:
            observation.reward = 1
            observation.done = True
        return observation

    def _step_impl(self, action, **options):
        raise NotImplementedError

    def close(self):
        self.server.open.discard(self)
        super().close()
