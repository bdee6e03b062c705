"""Keys, limits, and the end of calls and episodes."""

import asyncio
import gzip
import json
import logging
import signal
import socket
import threading
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import pytest

from nemo_rl.agents.chat import ChatToolCall
from nemo_rl.agents.endpoint.server import serving
from nemo_rl.errors import UserError, WorkerLost
from tests.support.endpoint import MAX_BYTES, Scripted, in_a_thread, reply

pytestmark = pytest.mark.xdist_group("endpoint")

ASK = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "Hi"}]}
BODY = json.dumps(ASK).encode()


class Hanging:
    """A step of a script that waits until it is cancelled."""

    def __init__(self):
        self.started = asyncio.Event()
        self.cancelled = asyncio.Event()

    async def __call__(self):
        self.started.set()
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)  # as when an engine is told to abort
            self.cancelled.set()


async def send(endpoint, body=BODY, key=None, length=None):
    """Starts a request, and gives its connection."""
    url = urlsplit(endpoint.base_url)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {key or endpoint.api_key}\r\n"
    writer.write(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return reader, writer


async def status_of(connection):
    reader, writer = connection
    line = await reader.readline()
    writer.close()
    return int(line.split()[1])


@asynccontextmanager
async def served():
    async with asyncio.timeout(60), serving("policy", max_request_bytes=MAX_BYTES) as server:
        yield server


def test_each_key_reaches_its_own_session_until_its_episode_ends(agent, episode):
    import anthropic
    import openai

    def ask(key):
        return [
            lambda: agent.openai.with_options(api_key=key).chat.completions.create(**ASK),
            lambda: agent.anthropic.with_options(api_key=key).messages.create(**ASK),
            lambda: agent.openai.with_options(api_key=key).models.list(),
        ]

    with episode(session := Scripted()) as other:
        for call in ask(other.api_key):
            call()
    for call in [*ask(other.api_key), *ask(agent.address["api_key"][:-1])]:
        with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)) as refused:
            call()
        assert refused.value.request.headers["x-stainless-retry-count"] == "0"
    assert (len(session.requests), agent.requests) == (2, [])
    assert other.api_key not in repr(other) and other.base_url.startswith("http://127.0.0.1:")


def test_a_wrong_key_and_too_large_a_size_are_refused_before_the_body_is_sent():
    async def main():
        async with served() as server, server.episode(Scripted()) as endpoint:
            wrong, large = await send(endpoint, b"", "wrong", 9), await send(endpoint, b"", length=MAX_BYTES + 1)
            return await status_of(wrong), await status_of(large)

    assert asyncio.run(main()) == (401, 413)


def test_an_sdk_reads_the_refusal_of_a_large_request_and_does_not_send_it_again(agent):
    import anthropic

    with pytest.raises(anthropic.APIStatusError, match=f"larger than {MAX_BYTES:,} bytes") as refused:
        agent.anthropic.messages.create(**ASK, system="x" * 16 * MAX_BYTES)
    assert (refused.value.status_code, refused.value.request.headers["x-stainless-retry-count"]) == (413, "0")


def test_a_body_in_chunks_has_the_same_limit(agent):
    padded = BODY.ljust(MAX_BYTES)
    statuses = [agent.post("/messages", iter([padded, more])).status_code for more in (b"", b" ")]
    assert statuses == [200, 413]


def test_other_routes_and_compressed_bodies_are_refused_with_one_warning_each(agent, http, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nemo_rl"), "propagate", True)
    assert [agent.post("/embeddings", ASK).status_code for _ in range(2)] == [404, 404]
    headers = {"x-api-key": agent.address["api_key"], "content-encoding": "gzip"}
    url = agent.address["base_url"] + "/messages"
    assert http.post(url, content=gzip.compress(BODY), headers=headers).status_code == 415
    assert [agent.post("/messages", ASK | {"a\x1b[2J": 1}).status_code for _ in range(2)] == [400, 400]
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 3 and "/embeddings" in warnings[0] and all(map(str.isprintable, warnings))


def test_a_key_of_no_episode_gets_a_warning_that_does_not_show_it(http, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nemo_rl"), "propagate", True)
    with in_a_thread() as episode:
        with episode(Scripted()) as ended:
            pass
        for key, warnings in [(ended.api_key, 0), ("sk-of-a-provider", 1), ("", 1)]:
            assert http.post(f"{ended.base_url}/messages", headers={"x-api-key": key}).status_code == 401
            assert caplog.text.count("endpoint.api_key") == warnings and "sk-" not in caplog.text


def test_half_a_surrogate_pair_from_the_model_does_not_end_the_episode(agent):
    agent.script += [reply(calls=[ChatToolCall("c", "f", {"x": "\ud800"})])] * 2
    assert agent.post("/messages", ASK).json()["content"][1]["input"] == {"x": "\ud800"}
    assert agent.post("/responses", {"input": "Hi"}).json()["output"][1]["arguments"] == '{"x": "\ud800"}'


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_a_call_that_times_out_is_cancelled_and_its_retry_is_marked(agent, sdk, monkeypatch):
    monkeypatch.setattr(f"{sdk}._base_client.INITIAL_RETRY_DELAY", 0.001)
    cancelled = threading.Event()

    async def hang():
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    agent.script.append(hang)
    client = getattr(agent, sdk).with_options(timeout=0.3, max_retries=20)
    (client.messages if sdk == "anthropic" else client.chat.completions).create(**ASK)
    assert cancelled.wait(60)
    assert agent.requests[-1].is_retry and not agent.requests[0].is_retry


def test_the_end_of_an_episode_cancels_its_calls_and_waits_for_them():
    async def main():
        async with served() as server:
            async with server.episode(session := Scripted(hanging := Hanging())) as endpoint:
                unfinished, waiting = await send(endpoint, BODY[:5], length=len(BODY)), await send(endpoint)
                await hanging.started.wait()
            assert hanging.cancelled.is_set()
            unfinished[1].write(BODY[5:])
            assert [await status_of(waiting), await status_of(unfinished), len(session.requests)] == [401, 401, 1]

    asyncio.run(main())


@pytest.mark.parametrize("agent_goes_on", [False, True])
def test_a_sessions_failure_stops_the_agent_and_is_raised_by_its_episode_alone(agent_goes_on):
    async def failing(server, session, hanging):
        async with server.episode(session) as endpoint:
            connections = [await send(endpoint)]
            await hanging.started.wait()
            connections.append(await send(endpoint))
            with suppress(*[asyncio.CancelledError] * agent_goes_on):
                await asyncio.Future()
            assert await status_of(await send(endpoint)) == 401

    async def main():
        session = Scripted(hanging := Hanging(), failure := WorkerLost("An engine died."))
        async with served() as server, server.episode(Scripted()) as other:
            with pytest.raises(WorkerLost) as raised:
                await failing(server, session, hanging)
            assert raised.value is failure and hanging.cancelled.is_set() and len(session.requests) == 2
            assert await status_of(await send(other)) == 200

    asyncio.run(main())


def test_an_agents_own_error_leaves_its_episode_as_it_is():
    async def main():
        async with served() as server, server.episode(Scripted()):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        asyncio.run(main())


def test_the_server_leaves_signals_alone_and_holds_its_port_only_while_it_runs():
    async def main():
        def handlers():
            return [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), *logging.getLogger().handlers]

        before = handlers()
        async with served() as server, server.episode(Scripted()) as endpoint:
            assert await status_of(await send(endpoint)) == 200 and handlers() == before
            with pytest.raises(UserError, match=r"in use.*\n  Try another"):
                async with serving("policy", port=urlsplit(server.base_url).port, remedy="Try another."):
                    pass
        return urlsplit(server.base_url).port

    socket.create_server(("127.0.0.1", asyncio.run(main()))).close()
