"""The tinker SDK against two launches of a server: one rank, and after `kill -9`, EP 2 with engines of their own."""

import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import tinker
import torch
from tinker import AdamParams, ModelInput, SamplingParams

from nemo_rl.checkpointing.tensors import Piece, StoredTensors, write_index, write_pieces
from tests.support.adapters import Float64, in_peft
from tests.support.models import VOCAB, load_reference
from tests.support.processes import survivors, wait_until, writers_of
from tests.support.recipes import lora, megatron
from tests.support.server import ALPHA, CONTEXT, KEYS, Server, are_equal, datum, examples, logprobs_of, returned
from tests.support.training import worst_error

pytestmark = pytest.mark.slow

CE, PROMPT = "cross_entropy", ModelInput.from_ints(list(range(5, 17)))
# An epsilon under which Adam does not magnify rounding in tiny gradients.
ADAM = AdamParams(learning_rate=1e-2, eps=1e-2)
THREE = [
    ({"rank": 8}, AdamParams(learning_rate=1e-2, eps=1e-2, weight_decay=0.1)),
    ({"rank": 3, "train_unembed": False}, AdamParams(learning_rate=2e-2, eps=1e-3, beta1=0.5, grad_clip_norm=1)),
    ({"rank": 1, "train_attn": False}, AdamParams(learning_rate=5e-3, eps=1e-2, beta2=0.999)),
]


@pytest.fixture(scope="module")
def first(checkpoints, tmp_path_factory):
    with Server(checkpoints["glm5.2"], tmp_path_factory.mktemp("server")) as server:
        yield server


def train(trainer, seeds, adam=ADAM):
    futures = [(trainer.forward_backward(examples(seed), CE), trainer.optim_step(adam)) for seed in seeds]
    return [(backward.result(), step.result()) for backward, step in futures]


def refusal(future, error=tinker.BadRequestError):
    with pytest.raises(error) as caught:
        future.result(60)
    return str(caught.value)


@pytest.mark.nightly
def test_a_supervised_loop_learns_and_its_adapter_loads_in_peft(first):
    trainer, rng = first.trainer(rank=6, seed=0), np.random.default_rng(0)

    def counting():
        runs = (np.arange(start, start + 13) % 16 + 1 for start in rng.integers(16, size=8))
        return [datum(run[:-1], target_tokens=run[1:], weights=[1 / 96] * 12) for run in runs]

    adam = AdamParams(learning_rate=1e-2)
    steps = [(trainer.forward_backward(counting(), CE), trainer.optim_step(adam)) for _ in range(15)]
    losses = [backward.result().metrics["loss:sum"] for backward, _ in steps]
    assert losses[0] > 5 and losses[-1] < 0.5

    path = trainer.save_weights_for_sampler("counts").result().path
    sampler = first.service().create_sampling_client(path).result()
    greedy = SamplingParams(max_tokens=5, temperature=0)
    assert sampler.sample(ModelInput.from_ints([3, 4, 5]), 1, greedy).result().sequences[0].tokens == [6, 7, 8, 9, 10]

    folder, data = first.export(trainer), examples(0)
    assert json.loads((folder / "adapter_config.json").read_text())["r"] == 6
    model = in_peft(first.base, folder)
    expected = torch.cat([logprobs_of(model, own) for own in data])
    torch.testing.assert_close(returned(trainer.forward(data, CE)), expected, atol=1e-4, rtol=0)
    tokens = PROMPT.to_ints()
    nothing, *scores = sampler.compute_logprobs(PROMPT).result()
    expected = logprobs_of(model, datum(tokens[:-1], target_tokens=tokens[1:]))
    assert nothing is None and scores == pytest.approx(expected.tolist(), abs=1e-4)
    assert sampler.compute_logprobs(PROMPT, 2).result() == [None] * 10 + scores[-2:]


def reinforce(trainer, steps, loss):
    """The reward is the share of tokens from the vocabulary's first quarter."""
    rewards, before = [], [0.0] * (PROMPT.length - 1)
    for step in range(steps):
        sampler = trainer.save_weights_and_get_sampling_client().result()
        sequences = sampler.sample(PROMPT, 32, SamplingParams(max_tokens=4, stop=[], seed=step)).result().sequences
        own = np.array([np.mean(np.array(sequence.tokens) < VOCAB // 4) for sequence in sequences])
        data = [
            datum(
                PROMPT.to_ints() + sequence.tokens[:-1],
                target_tokens=PROMPT.to_ints()[1:] + sequence.tokens,
                logprobs=before + sequence.logprobs,
                advantages=before + [advantage] * 4,
            )
            for sequence, advantage in zip(sequences, own - own.mean(), strict=True)
        ]
        backward, _ = trainer.forward_backward(data, loss), trainer.optim_step(AdamParams(learning_rate=1e-2))
        sampled = torch.tensor([sequence.logprobs for sequence in sequences])
        assert (returned(backward).view(32, -1)[:, -4:] - sampled).abs().median() < 1e-4
        rewards.append(own.mean())
    return rewards


def test_an_rl_loop_learns(first):
    rewards = reinforce(first.trainer(rank=8, seed=0), 13, "importance_sampling")
    assert rewards[0] < 0.4 and rewards[-1] > 0.7


def check_three_adapters(server, alpha):
    """Gradients wait while the others take the room, so they travel to the host and the disk too."""

    def start():
        return [server.trainer(seed=seed, **shape) for seed, (shape, _) in enumerate(THREE)]

    alone, together = start(), start()
    starts = list(map(server.factors, alone))
    assert server.idle_files() >= 4
    for index, (trainer, (_, adam)) in enumerate(zip(alone, THREE, strict=True)):
        for step in range(2):
            for part in range(2):
                trainer.forward_backward(examples((index, step, part)), CE)
            trainer.optim_step(adam).result()
    for step in range(2):
        for part, (index, trainer) in itertools.product(range(2), enumerate(together)):
            trainer.forward_backward(examples((index, step, part)), CE).result()
        for trainer, (_, adam) in zip(together, THREE, strict=True):
            trainer.optim_step(adam).result()

    for index, (shape, adam) in enumerate(THREE):
        weights = server.factors(together[index])
        assert are_equal(weights, server.factors(alone[index]))
        assert {len(tensor) for name, tensor in weights.items() if "lora_A" in name} == {shape["rank"]}
        has = [any(part in name for name in weights) for part in ("self_attn", "lm_head")]
        assert has == [shape.get("train_attn", True), shape.get("train_unembed", True)]

        model = Float64(server.base, starts[index], alpha / shape["rank"])
        factors, betas = list(model.factors.values()), (adam.beta1, adam.beta2)
        optimizer = torch.optim.AdamW(factors, adam.learning_rate, betas, adam.eps, adam.weight_decay)
        for step in range(2):
            for own in examples((index, step, 0)) + examples((index, step, 1)):
                (-logprobs_of(model, own) * own.loss_fn_inputs["weights"].to_torch()).sum().backward()
            torch.nn.utils.clip_grad_norm_(factors, adam.grad_clip_norm or torch.inf)
            optimizer.step()
            optimizer.zero_grad()
        error = worst_error(weights, {name: own.detach() for name, own in model.factors.items()}, starts[index])
        assert error[0] < 5e-3, error


@pytest.mark.nightly
def test_three_adapters_with_room_for_two_end_as_each_does_alone_and_as_float64_does(first):
    check_three_adapters(first, ALPHA)


def test_ppo_importance_sampling_and_a_custom_loss_have_the_gradients_of_their_formulas(first):
    trainer = first.trainer(seed=1)
    train(trainer, [0])
    model, (example, *_) = Float64(first.base, first.factors(trainer), ALPHA / 4), examples(1)
    logprobs, rng = logprobs_of(model, example), torch.Generator().manual_seed(0)
    old = (logprobs.detach() + 0.3 * torch.randn(len(logprobs), generator=rng)).float()
    gains, ratio = torch.randn(len(logprobs), generator=rng), (logprobs - old).exp()
    targets = example.loss_fn_inputs["target_tokens"]
    data = [datum(example.model_input.to_ints(), target_tokens=targets, logprobs=old, advantages=gains)]
    bounds = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.3}
    clipped = torch.where(gains > 0, ratio.clamp(max=1.3), ratio.clamp(min=0.9))
    for ask, loss in [
        (lambda: trainer.forward_backward(data, "importance_sampling"), -(ratio * gains).sum()),
        (lambda: trainer.forward_backward(data, "ppo", bounds), -(clipped * gains).sum()),
        (
            lambda: trainer.forward_backward_custom([example], lambda _, own: (own[0].square().sum(), {})),
            logprobs.square().sum(),
        ),
    ]:
        gradients = torch.autograd.grad(loss, list(model.factors.values()), retain_graph=True)
        assert ask().result().metrics["loss:sum"] == pytest.approx(loss.item(), rel=1e-4)
        norm = trainer.optim_step(AdamParams(learning_rate=0)).result().metrics["grad_norm"]
        assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(gradients)), rel=1e-4)


@pytest.mark.nightly
def test_samplers_keep_their_own_weights_and_heed_their_settings(first):
    trainer, service = first.trainer(seed=2), first.service()
    base = service.create_sampling_client(base_model=first.base).result()
    train(trainer, [0])
    early, tokens = trainer.save_weights_and_get_sampling_client().result(), PROMPT.to_ints()
    scored = datum(tokens[:-1], target_tokens=tokens[1:], weights=[1.0] * 11)
    expected = [logprobs_of(load_reference(first.base), scored), returned(trainer.forward([scored], CE))]
    train(trainer, [1])
    expected.append(returned(trainer.forward([scored], CE)))
    late = pickle.loads(pickle.dumps(trainer.save_weights_and_get_sampling_client().result()))
    futures = [sampler.compute_logprobs(PROMPT) for sampler in (base, early, late) * 2]
    for future, own in zip(futures, expected * 2, strict=True):
        assert future.result()[1:] == pytest.approx(own.tolist(), abs=1e-4)
    late.holder.close()  # a copy has connections of its own

    def draw(**settings):
        return base.sample(PROMPT, 2, SamplingParams(**{"max_tokens": 6, "seed": 3} | settings)).result().sequences

    free, other = draw(stop=[])
    assert free.tokens != other.tokens and free.tokens == draw(stop=[])[0].tokens and free.stop_reason == "length"
    stopped = draw(stop=[free.tokens[2]])[0]
    assert (stopped.tokens, stopped.stop_reason) == (free.tokens[:3], "stop")
    assert draw(top_k=1)[0].tokens == draw(temperature=0)[0].tokens == draw(top_p=1e-3)[0].tokens
    assert len(draw(max_tokens=None, stop=[])[0].tokens) == CONTEXT - PROMPT.length
    (model,) = first.rest().get_server_capabilities().result().supported_models
    assert (model.model_name, model.max_context_length) == (first.base, CONTEXT)
    assert base.compute_logprobs(ModelInput.from_ints([7])).result() == [None]

    for _ in range(8):
        trainer.save_weights_and_get_sampling_client().result()
    assert "keeps the 8 last used" in refusal(early.compute_logprobs(PROMPT), tinker.NotFoundError)


@pytest.mark.nightly
def test_sixteen_clients_at_once_lose_no_request(first):
    def client(number):
        service = first.new_service(KEYS[number // 4])
        trainer = service.create_lora_training_client(first.base, 1 + number % 4, seed=0).result()
        steps = train(trainer, range(2))
        sampler = trainer.save_weights_and_get_sampling_client().result()
        draws = [sampler.sample(PROMPT, 2, SamplingParams(max_tokens=2, seed=seed, stop=[])) for seed in range(3)]
        drawn = tuple(tuple(sequence.tokens) for own in draws for sequence in own.result().sequences)
        assert [step.metrics["updates"] for _, step in steps] == [1, 2] and list(map(len, drawn)) == [2] * 6
        return steps[1][0].metrics["loss:sum"], steps[1][1].metrics["grad_norm"], drawn

    with ThreadPoolExecutor(16) as threads:
        results = list(threads.map(client, range(16)))
    assert results == results[:4] * 4 and len(set(results)) == 4  # those of one rank did the same


def test_a_request_whose_acceptance_is_lost_is_sent_again_and_applied_once(first, monkeypatch):
    def run():
        trainer = first.trainer(seed=3)
        ((_, step),) = train(trainer, [0])
        trainer.save_weights_and_get_sampling_client().result()
        return step.metrics, trainer

    (metrics, calm), send, lost = run(), httpx.AsyncClient.send, set()
    routed_experts = {"create_model", "forward_backward", "optim_step", "save_weights_for_sampler"}

    async def lose_first_answers(client, request, **options):
        response = await send(client, request, **options)
        if (route := request.url.path.rpartition("/")[2]) in routed_experts - lost:
            lost.add(route)
            raise httpx.ReadError("lost")
        return response

    monkeypatch.setattr(httpx.AsyncClient, "send", lose_first_answers)
    again, troubled = run()
    assert lost == routed_experts and again == metrics and are_equal(first.factors(troubled), first.factors(calm))
    other = first.post("optim_step", json={"model_id": troubled.model_id, "seq_id": 2, "adam_params": {}})
    assert other.status_code == 400 and "Another request was accepted" in other.text


def test_a_wrong_key_anothers_adapter_a_path_and_an_oversized_request_are_refused_at_once(first):
    trainer, stranger, rest = first.trainer(), first.service(KEYS[1]), first.rest(KEYS[1])
    path, name = trainer.save_state("mine").result().path, trainer.model_id
    with pytest.raises(tinker.AuthenticationError):
        first.trainer(key="tml-" + "x" * 24)
    assert first.post("create_session", key="").status_code == 401

    refusal(stranger.create_training_client_from_state(path), tinker.NotFoundError)
    refusal(stranger.create_sampling_client(path), tinker.NotFoundError)
    refusal(rest.list_checkpoints(name), tinker.NotFoundError)
    refusal(rest.delete_checkpoint_from_tinker_path(path), tinker.NotFoundError)
    assert path not in [own.tinker_path for own in rest.list_user_checkpoints().result().checkpoints]
    step = {"model_id": name, "seq_id": 9, "adam_params": {}}
    for route, body in {"optim_step": step, "retrieve_future": {"request_id": f"{name}#1"}}.items():
        assert first.post(route, KEYS[1], json=body).status_code == 404

    for wrong in ("../up", "..", "/abs", "a/b", ""):
        assert "not a checkpoint's name" in refusal(trainer.save_state(wrong))
    assert "not a checkpoint's" in refusal(stranger.create_training_client_from_state("tinker://../weights/mine"))

    many = np.zeros(1_200_000, np.int64)
    too_large = trainer.forward_backward([datum(many, target_tokens=many, weights=many.astype(np.float32))], CE)
    assert "the limit is 16,777,216" in refusal(too_large, tinker.APIStatusError)
    assert first.post("forward_backward", content=iter([b"0"])).status_code == 411
    assert train(trainer, [0])[0][1].metrics["updates"] == 1


def test_a_bad_request_fails_alone(first):
    trainer, twin, failed = first.trainer(seed=4), first.trainer(seed=4), tinker.RequestFailedError
    assert "no gradient" in refusal(trainer.optim_step(ADAM), failed)
    trainer.forward_backward(examples(0), CE)
    overflowing = datum([1, 2], target_tokens=[2, 3], logprobs=[-200.0, 0], advantages=[1.0, 1])
    assert "not finite" in refusal(trainer.forward_backward([overflowing], "importance_sampling"), failed)
    assert "outside 0 to 287" in refusal(trainer.forward([datum([VOCAB], target_tokens=[0], weights=[1.0])], CE))
    assert "the loss 'dro'" in refusal(trainer.forward_backward(examples(0), "dro"))
    assert "from 1 to 8" in refusal(first.service().create_lora_training_client(first.base, 9))
    assert "does not implement GET" in refusal(first.rest().list_sessions(), tinker.NotFoundError)
    assert [first.post(route, content=b"{").status_code for route in ("asample", "forward_backward")] == [400, 400]
    trainer.optim_step(ADAM)
    train(twin, [0])
    assert are_equal(first.factors(trainer), first.factors(twin))


def test_weights_that_have_diverged_fail_only_their_own_sampler(first):
    trainer = first.trainer(seed=4)
    for name, size, message in [("nan", torch.nan, "not finite"), ("huge", 1e9, "disagree on the probe")]:
        path = trainer.save_weights_for_sampler(name).result().path
        (folder,) = first.folder.glob(f"saved/adapters/*/{trainer.model_id}/sampler_weights/{name}/*")
        stored = StoredTensors(folder)
        tensors = {key: stored.read(key) for key in stored.blocks}
        tensors["lm_head.lora_B.weight"].normal_().mul_(size)
        pieces = [Piece(key, own.shape, (0,) * own.dim(), own) for key, own in tensors.items()]
        write_index(folder, write_pieces(folder, 0, pieces))
        sampler = trainer.create_sampling_client(path).result()
        assert message in refusal(sampler.compute_logprobs(PROMPT), tinker.RequestFailedError)
    assert len(trainer.save_weights_and_get_sampling_client().result().compute_logprobs(PROMPT).result()) == 12


def test_checkpoints_are_listed_replaced_and_deleted_and_a_damaged_one_harms_nothing(first):
    trainer, service, rest, data = first.trainer(seed=5), first.new_service(), first.rest(), examples(9)
    path = trainer.save_state("a").result().path
    train(trainer, [0])
    assert "exists already" in refusal(trainer.save_state("a"), tinker.RequestFailedError)
    trainer.save_state("a", ttl_seconds=3600, overwrite=True, user_metadata={"step": "1"}).result()
    (listed,) = rest.list_checkpoints(trainer.model_id).result().checkpoints
    assert (listed.tinker_path, listed.user_metadata, (listed.expires_at - listed.time).seconds) == (
        path,
        {"step": "1"},
        3600,
    )
    assert rest.get_weights_info_by_tinker_path(path).result().lora_rank == 4
    before, loaded = returned(trainer.forward(data, CE)), service.create_training_client_from_state(path).result()
    assert torch.equal(returned(loaded.forward(data, CE)), before) and train(loaded, [1])[0][1].metrics["updates"] == 1

    (file,) = first.folder.glob(f"saved/adapters/*/{trainer.model_id}/weights/a/*/__0_0.distcp")
    file.write_bytes(file.read_bytes()[::-1])
    assert "wrong checksum" in refusal(service.create_training_client_from_state(path), tinker.RequestFailedError)
    assert torch.equal(returned(trainer.forward(data, CE)), before)
    rest.delete_checkpoint_from_tinker_path(path).result()
    assert rest.list_checkpoints(trainer.model_id).result().checkpoints == [] and not file.exists()

    loaded.save_weights_and_get_sampling_client().result()
    for _ in range(2):  # which send that adapter and its sampler's weights to the disk
        service.create_lora_training_client(first.base, 1).result()
    idle = first.idle_files()
    service.close("success").result()
    wait_until(lambda: first.idle_files() == idle - 2, first.process, 30)
    assert first.post("get_info", json={"model_id": loaded.model_id}).status_code == 404


@pytest.fixture(scope="module")
def killed(first):
    """In the middle of a save, with more of them waiting. The tests above are the last that `first` answers."""
    trainer, states, saves = first.trainer(rank=5, seed=6), [], []
    for step in range(8):
        trainer.forward_backward(examples(step), CE)
        trainer.optim_step(ADAM)
        states.append(trainer.forward(examples(99), CE))
        saves.append((trainer.save_state(f"step-{step}"), trainer.save_state("latest", overwrite=True)))
    latest = saves[2][1].result().path
    workers = writers_of("policy-rank-0.log", first.family) + writers_of("engine-0.log", first.family)
    wait_until(lambda: any(first.folder.glob("saved/tmp_server/*/*.distcp")), first.process)
    first.process.kill()
    first.process.wait()
    acknowledged = [own.result().path for own, _ in saves if own.future().done()]
    states = [returned(state) for state in states if state.future().done()]
    assert 3 <= len(acknowledged) < len(saves)
    return SimpleNamespace(paths=acknowledged, latest=latest, states=states, trainer=trainer, workers=workers)


@pytest.fixture(scope="module")
def second(first, killed):
    """With another largest rank and another alpha, neither of which may change a saved adapter."""
    layout = ["cluster.cpu_ranks=2", *megatron(ep=2), "policy.generation.colocated.enabled=false"]
    port = first.url.rpartition(":")[2]
    with Server(first.base, first.folder, f"--port={port}", *layout, *lora(dim=11, alpha=7)) as server:
        yield server


@pytest.mark.nightly
def test_after_kill_9_every_acknowledged_state_loads_at_another_layout(killed, second):
    assert len(killed.workers) >= 2 and survivors(killed.workers) == []
    service = second.service()

    def state_of(trainer):
        own = returned(trainer.forward(examples(99), CE))
        return [step for step, state in enumerate(killed.states) if torch.allclose(own, state, atol=1e-3)]

    loaded = [service.create_training_client_from_state_with_optimizer(path).result() for path in killed.paths]
    assert list(map(state_of, loaded)) == [[step] for step in range(len(loaded))]
    assert state_of(service.create_training_client_from_state(killed.latest).result())[0] >= 2
    assert train(loaded[1], [2])[0][1].metrics["updates"] == 3 and state_of(loaded[1]) == [2]  # with Adam's state
    stale = second.post("get_info", json={"model_id": killed.trainer.model_id})
    assert stale.status_code == 404 and "restarted" in stale.text


@pytest.mark.nightly
def test_three_adapters_end_as_each_does_alone_under_ep_2(second):
    check_three_adapters(second, 7)


@pytest.mark.nightly
def test_engines_of_their_own_sample_for_one_client_while_another_trains(second):
    trainers = [second.trainer(rank, key, seed=0) for rank, key in zip((2, 11), KEYS, strict=False)]
    with ThreadPoolExecutor(2) as threads:
        rewards = list(threads.map(reinforce, trainers, (2, 2), ("ppo", "importance_sampling")))
    assert rewards[0][0] == rewards[1][0]  # both start as the base


@pytest.mark.nightly
def test_a_workers_death_ends_the_server_and_its_waiting_requests(second):
    trainer, family = second.trainer(), second.family
    (rank,) = writers_of("policy-rank-1.log", family)
    rank.suspend()
    waiting = trainer.forward(examples(0), CE)
    with pytest.raises(TimeoutError):
        waiting.result(1)
    rank.kill()
    assert "The server has stopped" in refusal(waiting, tinker.RequestFailedError)
    assert second.process.wait(60) == 1 and survivors(family) == []
    assert "policy rank 1 on 127.0.0.1 died" in second.output() and "Traceback" not in second.output()
