"""An endpoint in a thread of its own, whose sessions answer from a script."""

import asyncio
import threading
from contextlib import contextmanager

from nemo_rl.agents.chat import ChatResponse, ChatToolCall
from nemo_rl.agents.endpoint.server import serving

MAX_BYTES = 1 << 18
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]
CALLS = [ChatToolCall("call_1", "weather", {"city": "Zürich"}), ChatToolCall("call_2", "weather", {"city": 'a "b"\n'})]


def reply(content="Sunny.", reasoning="", calls=(), finish="stop", stop_string=None):
    return ChatResponse(content, reasoning, list(calls), finish, 11, 7, stop_string)


class Scripted:
    """Answers with its replies in turn, and then with a plain one. An exception is raised, and a function awaited."""

    def __init__(self, *script):
        self.script = list(script)
        self.requests = []

    async def complete(self, request):
        self.requests.append(request)
        step = self.script.pop(0) if self.script else reply()
        if isinstance(step, Exception):
            raise step
        return await step() if callable(step) else step

    def count_tokens(self, request):
        self.requests.append(request)
        return 100 * len(request.messages) + len(request.tools)


@contextmanager
def in_a_thread():
    """Gives a function from a session to a context manager for its `Endpoint`."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)

    @contextmanager
    def entered(manager):
        value, leave = asyncio.Queue(), asyncio.Event()

        async def hold():
            async with manager as held:
                value.put_nowait(held)
                await leave.wait()

        holding = asyncio.run_coroutine_threadsafe(hold(), loop)
        try:
            yield asyncio.run_coroutine_threadsafe(value.get(), loop).result(60)
        finally:
            loop.call_soon_threadsafe(leave.set)
            holding.result(60)

    thread.start()
    try:
        with entered(serving("policy", max_request_bytes=MAX_BYTES)) as server:
            yield lambda session: entered(server.episode(session))
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
