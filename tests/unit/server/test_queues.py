import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from nemo_rl.errors import RunError
from nemo_rl.server import limits
from nemo_rl.server.adapters import ClientAdapter
from nemo_rl.server.errors import ApiError, NotFound, TooManyRequests
from nemo_rl.server.fair_lock import FairLock
from nemo_rl.server.futures import Futures
from nemo_rl.server.samplers import ClientSampler
from nemo_rl.server.sessions import Sessions
from nemo_rl.server.tasks import Tasks


def test_a_key_with_many_clients_gets_no_more_turns_than_a_key_with_one():
    lock, order = FairLock(), []

    async def client(name):
        for _ in range(3):
            async with lock.acquire(name[0]):
                order.append(name)
                await asyncio.sleep(0)

    async def run():
        await asyncio.gather(*map(client, ["a1", "a2", "a3", "b1"]))

    asyncio.run(run())
    assert order == ["a1", "b1", "a2", "b1", "a3", "b1", *["a1", "a2", "a3"] * 2]


def test_a_sampler_that_never_runs_dry_still_gives_the_engines_up():
    lock, taken = FairLock(), []

    class DeviceScheduler:
        engines, is_contended = None, property(lambda _: lock.is_contended)

        @asynccontextmanager
        async def for_sampling(self, owner, weights):
            async with lock.acquire(owner):
                taken.append(owner)
                yield

    async def sample(sampler, ticks):
        async def run(engines):
            for _ in range(ticks):
                await asyncio.sleep(0)

        await sampler.sample(SimpleNamespace(requests=[None], run=run))

    async def run():
        greedy, modest = (ClientSampler(name, DeviceScheduler(), Tasks(), None) for name in ("greedy", "modest"))
        waiting = asyncio.gather(sample(greedy, 9), sample(modest, 1))

        async def flood(ticks):
            for _ in range(100):
                await sample(greedy, ticks)

        floods = asyncio.gather(flood(7), flood(11), flood(23))
        await waiting
        assert not floods.done()
        await floods

    asyncio.run(run())
    assert taken == ["greedy", "modest", "greedy"]


def test_a_full_queue_refuses_only_its_own_keys_new_requests_and_a_fault_ends_the_server(monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_REQUESTS", 2)

    async def run():
        tasks, gate, runs = Tasks(), asyncio.Event(), []
        futures = Futures(tasks)

        def submit(owner, name, size=1):
            async def work():
                await gate.wait()
                runs.append(name)
                if name == "fatal":
                    raise RunError("a worker failed")
                return {"name": name}

            futures.submit(owner, name, b"", size, "training", lambda: work)

        for owner, name in ["a1", "a2", "a2", "b3"]:
            submit(owner, name)
        for owner, size in [("a", 1), ("b", limits.QUEUED_BYTES)]:
            with pytest.raises(TooManyRequests):
                submit(owner, "4", size)
        assert await futures.result("a", "1", 0) is None
        gate.set()
        assert await futures.result("b", "3", 60) == {"name": "3"}
        submit("a", "2")
        submit("a", "fatal")
        await tasks.end.wait()
        assert runs == ["1", "2", "3", "fatal"] and isinstance(tasks.failure, RunError)

    asyncio.run(run())


def test_a_request_that_comes_after_a_later_one_is_refused():
    adapter = ClientAdapter("owner", SimpleNamespace(name="run"), None)
    adapter.queued(3, None)
    with pytest.raises(ApiError, match="Request 2 of run comes after request 3"):
        adapter.queued(2, None)


def test_a_silent_session_ends_and_makes_room(monkeypatch):
    monkeypatch.setattr(limits, "SESSIONS", 2)
    sessions = Sessions(None)
    silent, heard = sessions.open("a"), sessions.open("a")
    with pytest.raises(ApiError, match="the limit"):
        sessions.open("a")
    silent.last_heard = heard.last_heard = silent.last_heard - limits.IDLE_SECONDS - 1
    sessions.find("a", heard.name)
    sessions.close_silent()
    with pytest.raises(NotFound):
        sessions.find("a", silent.name)
    assert sessions.find("a", heard.name) is heard and sessions.open("a")
