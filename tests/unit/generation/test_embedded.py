import asyncio

import numpy as np
import pytest
import torch

from nemo_rl.config.schema.asynchrony import Asynchrony
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.generation.embedded import decoding
from nemo_rl.generation.embedded.decoding import sample
from nemo_rl.policy.layers.head import label_logprobs
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.records.trajectory import Sample
from tests.support.engines import embedded_engine
from tests.support.models import FAMILIES, VOCAB, load_reference, reference_logprobs

PROMPTS = {new: np.arange(3, 3 + length, dtype=np.int32) for length, new in ((20, 4), (3, 9), (11, 6))}
REQUESTS = [Request(prompt, new + n, new, Sampling(0.8)) for new, prompt in PROMPTS.items() for n in (0, 100)]


def generate(engine, requests=REQUESTS):
    async def all_at_once():
        return await asyncio.gather(*map(engine.generate, requests))

    return asyncio.run(all_at_once())


def trainer_logprobs(logits, tokens, sampling):
    return label_logprobs(logits, torch.eye(logits.shape[1]), tokens, sampling, Axis(), None)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_padded_cached_decoding_gives_the_logprobs_of_a_plain_pass(checkpoints, family):
    reference, engine = load_reference(checkpoints[family]), embedded_engine(checkpoints[family])
    for request, completion in zip(REQUESTS, generate(engine), strict=True):
        whole = Sample.scoring(request.prompt, completion.tokens)
        np.testing.assert_allclose(completion.logprobs, reference_logprobs(reference, whole, 0.8).detach(), atol=1e-4)


@pytest.mark.parametrize("recomputes", [True, False])
def test_each_token_of_a_response_that_is_refitted_midway_names_its_weights(checkpoints, recomputes):
    folder = checkpoints["glm5.2"]
    engine = embedded_engine(folder, asynchrony=Asynchrony(1, True, recomputes), replay_kinds=("routed_experts",))
    old, new = load_reference(folder), load_reference(folder)
    new.model.embed_tokens.weight.data *= 1.5

    async def refit_midway():
        answers = asyncio.gather(*map(engine.generate, REQUESTS))
        for _ in range(6):
            await asyncio.sleep(0)
        await engine.pause()
        for _ in range(20):  # it must stand still
            await asyncio.sleep(0)
        engine._load([("model.embed_tokens.weight", new.model.embed_tokens.weight)])
        engine._version = 0
        await engine.wake()
        return await answers

    for request, own in zip(REQUESTS[2:], asyncio.run(refit_midway())[2:], strict=True):
        whole, is_new = Sample.scoring(request.prompt, own.tokens), own.versions == 0
        before, after = (reference_logprobs(model, whole, 0.8).detach().numpy() for model in (old, new))
        assert (
            is_new[-1] and not is_new[0] and len(own.replay.routed_experts) == len(request.prompt) + len(own.tokens) - 1
        )
        assert np.allclose(own.logprobs[~is_new], before[~is_new], atol=1e-4)
        assert np.allclose(own.logprobs[is_new], after[is_new], atol=1e-4) == recomputes
        assert np.abs(own.logprobs - before)[is_new].min() > 1e-4


def test_a_response_depends_on_its_seed_and_not_on_its_batch(checkpoints):
    together, alone = (generate(embedded_engine(checkpoints["llama"], batch_size=size)) for size in (32, 1))
    tokens = [[completion.tokens.tolist() for completion in run] for run in (together, alone)]
    assert tokens[0] == tokens[1] and tokens[0][0] != tokens[0][1]


def scripted(monkeypatch, scripts):
    """Row i, which has seed i, writes scripts[i]."""
    plans = {}
    for seed, script in enumerate(scripts):
        plans |= dict(zip(np.random.default_rng(seed).random(len(script)), script, strict=True))
    monkeypatch.setattr(
        decoding, "sample", lambda _, __, us: (torch.tensor([plans[u] for u in us]), torch.zeros(len(us)), None)
    )
    return [Request(np.array([2, 3], np.int32), seed, 4, Sampling()) for seed in range(len(scripts))]


def test_only_a_response_that_reaches_the_limit_without_a_stop_token_is_truncated(checkpoints, monkeypatch):
    scripts = [[9, 5], [9, 2], [9, 9, 9, 6], [9, 9, 9, 9]]
    completions = generate(embedded_engine(checkpoints["llama"], stop_tokens=(2, 5, 6)), scripted(monkeypatch, scripts))
    assert [completion.tokens.tolist() for completion in completions] == scripts
    assert [completion.finish_reason for completion in completions] == ["stop", "stop", "stop", "length"]


def test_a_stop_string_may_span_tokens(checkpoints, monkeypatch):
    tokenizer = Tokenizer(TokenizerConfig(name="bytes"), VOCAB).hf
    engine = embedded_engine(checkpoints["llama"], "policy.generation.stop_strings=[bc]", tokenizer=tokenizer)
    completions = generate(engine, scripted(monkeypatch, [tokenizer.encode(text) for text in ("abcd", "acbd")]))
    assert [(tokenizer.decode(own.tokens), own.finish_reason) for own in completions] == [
        ("abc", "stop"),
        ("acbd", "length"),
    ]


@pytest.mark.parametrize(("sampling", "expected"), [(Sampling(0.5), -0.1429), (Sampling(0.5, top_p=0.9), -0.1269)])
def test_sampler_and_trainer_apply_the_same_temperature_and_nucleus(sampling, expected):
    logits = torch.tensor([[2.0, 1.0, 0.0]])
    tokens, logprobs, _ = sample(logits, sampling, [0.0])
    assert (tokens.item(), logprobs.item()) == pytest.approx((0, expected), abs=1e-4)
    assert trainer_logprobs(logits, tokens, sampling)[0].tolist() == pytest.approx([expected, -0.1429], abs=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_they_agree_under_any_filter(seed):
    rng = np.random.default_rng(seed)
    sampling = Sampling(rng.uniform(0.3, 2), rng.choice([1, rng.uniform(0.1, 1)]), rng.choice([None, 1, 7, 99]))
    logits = torch.tensor(rng.normal(size=(16, 40)) * 2, dtype=torch.float32)
    tokens, logprobs, _ = sample(logits, sampling, rng.random(16).tolist())
    torch.testing.assert_close(trainer_logprobs(logits, tokens, sampling)[:, 0], logprobs)


def test_a_token_just_outside_the_trainers_nucleus_stays_finite():
    logprob = trainer_logprobs(torch.tensor([[2.0, 1.0, 0.0]]), torch.tensor([1]), Sampling(top_k=1))[0, 0]
    assert logprob.item() == pytest.approx(-1.3133, abs=1e-4)


def test_tokens_are_drawn_in_proportion():
    logits = torch.tensor([0.5, 0.0, 0.2, 0.3]).log().expand(1000, -1)
    tokens, *_ = sample(logits, Sampling(), (np.arange(1000) / 1000 + 5e-4).tolist())
    assert tokens.bincount().tolist() == [500, 0, 200, 300]
