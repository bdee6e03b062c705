"""Which engine a request goes to. The engines are real, and their workers are in this process."""

import asyncio
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from nemo_rl.distributed.stacks import abbreviated
from nemo_rl.errors import UserError, WorkerLost
from nemo_rl.generation.client import EngineClient
from nemo_rl.generation.group import Affinity, Engines
from nemo_rl.records.sampling import Request, Sampling
from tests.support.engines import embedded_engine


class Local:
    def __init__(self, engine):
        self.engine, self.seeds = engine, []

    async def call(self, method, *arguments):
        if method.__name__ == "submit":
            requests = pickle.loads(pickle.dumps(arguments[0], 5))
            self.seeds += [request.seed for request in requests.values()]
            return self.engine.submit(requests)
        if method.__name__ == "abort":
            return self.engine.abort(*arguments)
        return await getattr(self.engine, method.__name__)(*arguments)


def test_groups_stay_on_the_least_busy_engine_until_it_is_lost(checkpoints):
    workers = [Local(embedded_engine(checkpoints["llama"])) for _ in range(2)]
    clients = list(map(EngineClient, workers))

    async def work():
        engines, groups = Engines([SimpleNamespace(clients=clients)]), {name: Affinity() for name in range(4)}
        await engines.wake()

        def ask(*seeds):
            requests = {seed: Request(np.array([2, 3], np.int32), seed, 3, Sampling()) for seed in seeds}
            return asyncio.gather(*(engines.generate(own, groups[seed // 10]) for seed, own in requests.items()))

        first = await ask(0, 1, 2, 10, 20, 3, 30)
        assert [worker.seeds for worker in workers] == [[0, 1, 2, 3], [10, 20, 30]]
        again = ask(10, 20)
        for _ in range(3):
            await asyncio.sleep(0)
        clients[1].fail(WorkerLost("gone"))
        assert [own.tokens.tolist() for own in await again] == [own.tokens.tolist() for own in first[3:5]]
        assert [worker.seeds[-2:] for worker in workers] == [[10, 20]] * 2

    asyncio.run(work())


def test_a_response_counts_only_once_its_engine_has_answered(checkpoints):
    workers = [Local(embedded_engine(checkpoints["llama"])) for _ in range(2)]
    clients = list(map(EngineClient, workers))

    async def work():
        engines = Engines([SimpleNamespace(clients=clients)])
        answers = {client: asyncio.Future() for client in clients}
        await engines.wake(answers.get)
        request = Request(np.array([2, 3], np.int32), 7, 3, Sampling())
        response = asyncio.create_task(engines.generate(request, Affinity()))
        for client, worker, error in zip(clients, workers, [WorkerLost("gone"), None], strict=True):
            for _ in range(100):
                await asyncio.sleep(0)
            assert (worker.seeds, client.load, response.done()) == ([7], 0, False)
            answers[client].set_exception(error) if error else answers[client].set_result(None)
        assert len((await response).tokens) == 3
        with pytest.raises(WorkerLost, match="gone"):
            await engines.answers()

    asyncio.run(work())


def test_a_response_that_spans_an_unanswered_question_is_sampled_again(checkpoints):
    client = EngineClient(worker := Local(embedded_engine(checkpoints["llama"])))

    async def fail(client):
        raise WorkerLost("a peer is gone")

    async def work():
        engines = Engines([SimpleNamespace(clients=[client])], in_flight=True)
        await engines.wake()
        request = Request(np.array([2, 3], np.int32), 7, 99, Sampling(), ignores_stops=True)
        response = asyncio.create_task(engines.generate(request, Affinity()))
        await asyncio.sleep(0)
        for question in (fail, lambda client: asyncio.sleep(0)):
            await engines.hold()
            await engines.wake(question)
        assert worker.seeds == [7] and client.load == 1
        await response
        assert worker.seeds == [7, 7]

    asyncio.run(work())


@pytest.mark.parametrize("wait", [0, 1, 2, 3, 12])
def test_a_cancelled_request_frees_the_engine_and_leaves_its_neighbour_alone(checkpoints, wait):
    engine, steps = embedded_engine(checkpoints["llama"]), []
    engine._model.register_forward_pre_hook(lambda model, inputs: steps.append(len(inputs[0])))
    client, prompt = EngineClient(Local(engine)), np.array([2, 3], np.int32)

    async def work():
        long, short = (client.generate(Request(prompt, 0, length, Sampling())) for length in (200, 20))
        for _ in range(wait):
            await asyncio.sleep(0)
        long.cancel()
        await client.drain()
        assert len(steps) == 20 and steps[-1] == 1 and client.load == 0
        alone = await client.generate(Request(prompt, 0, 20, Sampling()))
        assert short.result().tokens.tolist() == alone.tokens.tolist()

    asyncio.run(work())


def test_an_engines_refusal_reaches_the_request_that_waits():
    async def refuse(method, *arguments):
        raise UserError("no such setting")

    async def ask():
        request = Request(np.array([2, 3], np.int32), 0, 3, Sampling())
        await asyncio.wait_for(EngineClient(SimpleNamespace(call=refuse)).generate(request), 60)

    with pytest.raises(UserError, match="no such setting"):
        asyncio.run(ask())


def test_workers_are_named_in_short():
    names = [f"policy rank {rank}" for rank in (0, 1, 2, 10, 12, 11, 5)] + ["engine 0", "engine 0 node 1"]
    assert abbreviated(names) == "policy rank 0-2,5,10-12, engine 0, engine 0 node 1"
