"""The HTTP layer, with a policy that only scores."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import numpy as np
from tinker import types
from tinker.proto import tinker_public_pb2 as wire
from tinker.proto.request_conv import forward_backward_request_to_proto

from nemo_rl.models.model import read_model
from nemo_rl.runtime.http import owner_of
from nemo_rl.server import limits
from nemo_rl.server.adapters import SharedState
from nemo_rl.server.app import make_app
from nemo_rl.server.futures import Futures
from nemo_rl.server.routes import sampling, service, training
from nemo_rl.server.served_model import ServedModel
from nemo_rl.server.sessions import Sessions
from nemo_rl.server.tasks import Tasks
from tests.support.recipes import lora, tiny


async def nothing(*arguments):
    pass


async def minus_the_labels(samples, sampling):
    return [-sample.labels.astype(np.float32) for sample in samples]


def client():
    pool = SimpleNamespace(create=nothing, install=nothing, policy=SimpleNamespace(forward=minus_the_labels))

    @asynccontextmanager
    async def for_training(owner):
        yield pool

    served, tasks = ServedModel("tiny", "tiny", read_model(tiny(*lora(dim=4)).policy), 6), Tasks()
    sessions = Sessions(SharedState(served, SimpleNamespace(pool=pool, for_training=for_training), None, tasks))
    app = make_app(
        frozenset([owner_of("key")]), sessions, Futures(tasks), [service.router, training.router, sampling.router]
    )
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://127.0.0.1/api/v1", headers={"x-api-key": "key"}
    )


def test_headers_are_checked_before_any_route():
    cases = [
        {},
        {"x-api-key": "other"},
        {"content-encoding": "gzip"},
        {"content-length": str(limits.REQUEST_BYTES + 1)},
    ]

    async def run():
        async with client() as http:
            return [(await http.get("/healthz", headers=headers)).status_code for headers in cases]

    assert asyncio.run(run()) == [200, 401, 411, 413]


def test_a_forward_request_is_answered_once_and_its_number_cannot_be_reused():
    def body(model, labels):
        data = [types.Datum(types.ModelInput.from_ints([1, 2]), {"target_tokens": labels, "weights": [1.0, 0.5]})]
        inputs = types.ForwardBackwardInput(data=data, loss_fn="cross_entropy")
        request = types.ForwardBackwardRequest(forward_backward_input=inputs, model_id=model, seq_id=1)
        message = forward_backward_request_to_proto(request)
        message.forward_only = True
        return message.SerializeToString()

    async def run():
        async with client() as http:
            opening = {"tags": [], "user_metadata": None, "sdk_version": "0.43"}
            session = (await http.post("/create_session", json=opening)).json()["session_id"]
            adapter = {"session_id": session, "model_seq_id": 0, "base_model": "tiny"}
            adapter["lora_config"] = {"rank": 2, "train_unembed": False}
            model = (await http.post("/create_model", json=adapter)).json()["model_id"]
            sent = [await http.post("/forward_backward", content=body(model, [2, last])) for last in (3, 3, 4)]
            assert [response.status_code for response in sent] == [200, 200, 400]
            return await http.post("/retrieve_future", json={"request_id": sent[0].json()["request_id"]})

    output = wire.ForwardBackwardOutput.FromString(asyncio.run(run()).content)
    assert np.frombuffer(output.loss_fn_outputs[0].fields["logprobs"].data, np.float32).tolist() == [-2, -3]
    assert output.metrics["loss:sum"] == 3.5
