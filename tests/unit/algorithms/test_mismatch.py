"""The parts of a mismatch's breakdown that need no run."""

import asyncio
import re

import numpy as np
import pytest

from nemo_rl.algorithms.mismatch import causes
from nemo_rl.algorithms.mismatch.causes import Presence
from nemo_rl.algorithms.mismatch.quantisation import EngineRounding, quantisation
from nemo_rl.algorithms.mismatch.resampling import resampled, stretches_of
from nemo_rl.algorithms.mismatch.rescoring import Errors
from nemo_rl.config import load_config
from nemo_rl.errors import UserError
from nemo_rl.models.model import read_model
from nemo_rl.records.sampling import Completion, Sampling
from nemo_rl.records.trajectory import Branch, Sample
from tests.support.recipes import FP8, TINY, megatron, on_checkpoint, tiny

VLLM, FP8_TRAINING = "policy.generation.backend=vllm", "policy.megatron_cfg.fp8_cfg.enabled=true"


def random_tree(rng):
    """Each token is its own index. A path's first token has no label."""
    tokens = np.arange(rng.integers(20, 700), dtype=np.int32)
    starts = np.sort(rng.choice(tokens[4:], rng.integers(4), replace=False))
    branches = tuple(Branch(int(start), int(rng.integers(-1, start))) for start in starts)
    mask = rng.random(len(tokens)) > rng.choice([0, 0.2])
    mask[[branch.start for branch in branches if branch.parent < 0]] = False
    return Sample(tokens[:3], tokens[3:], mask[3:], branches=branches)


@pytest.mark.parametrize("seed", range(20))
def test_stretches_hold_each_generated_token_once_and_follow_their_paths(seed):
    sample = random_tree(np.random.default_rng(seed))
    parents, seen = {branch.start: branch.parent for branch in sample.branches}, []
    for stretch in stretches_of(sample):
        tokens = sample.response[stretch.start :][: stretch.length].tolist()
        path = [*stretch.context().tolist(), *tokens]
        assert [parents.get(token, token - 1) for token in path] == [-1, *path[:-1]] and len(tokens) <= 128
        seen += tokens
    assert seen == sample.response[sample.loss_mask].tolist()


def test_a_long_response_has_its_share_of_the_tokens_that_are_sampled_again():
    class Engines:
        async def generate(self, request, affinity):
            tokens = np.zeros(request.max_new_tokens, np.int32)
            return Completion(tokens, tokens.astype(np.float32), "length", tokens)

    samples = [Sample.scoring(np.array([size], np.int32), np.zeros(size, np.int32)) for size in [50, 450] * 150]
    fresh = asyncio.run(resampled(Engines(), samples, Sampling(), np.random.default_rng(0)))
    share = np.average([sample.prompt[0] == 450 for sample in fresh], weights=[len(s.response) for s in fresh])
    assert len(fresh) == len(samples) and share == pytest.approx(0.9, abs=0.03)


def test_the_standard_error_is_the_spread_of_the_mean_over_samples_of_responses():
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 100, (1000, 32))
    draws = [Errors(own * rng.exponential(size=32), own) for own in tokens]
    spread = np.std([draw.mean for draw in draws])
    assert np.mean([draw.standard_error for draw in draws]) == pytest.approx(spread, rel=0.1)
    assert Errors(np.ones(1), np.ones(1)).standard_error is None


def assessed(config):
    on_hopper = config.policy.generation.engine.fp8_kernels
    rounding = EngineRounding(on_hopper or config.policy.generation.vllm_cfg.pow2_weight_scaling_factors, on_hopper)
    model, sample = read_model(config.policy), Sample.scoring(np.zeros(30, np.int32), np.zeros(2, np.int32))
    return {
        "staleness": causes.staleness(config, config.asynchrony.max_age),
        "routing": causes.routing(config, model.architecture),
        "indexer": causes.indexer(config, model.architecture, [sample]),
        "quantisation": quantisation(config, model, rounding),
    }


APART = ["policy.generation.colocated.enabled=false", "loss_fn.use_importance_sampling_correction=true"]
IN_FP8 = [*FP8, VLLM, "policy.precision=bfloat16"]


@pytest.mark.parametrize(
    ("cause", "recipe", "overrides"),
    [
        ("staleness", TINY, [*APART, "grpo.async_grpo.enabled=true"]),
        ("staleness", TINY, [*APART, "+async_rl.sampler.name=windowed"]),
        ("staleness", f"ppo{TINY[4:]}", [*APART, "ppo.async_ppo.enabled=true"]),
        ("routing", TINY, []),
        ("indexer", TINY, ["policy.indexer_replay={enabled:true,measure_only:true}"]),
        ("quantisation", TINY, FP8),
        ("quantisation", TINY, IN_FP8),
        ("quantisation", TINY, [*FP8, FP8_TRAINING]),
        ("quantisation", TINY, ["policy.precision=bfloat16", FP8_TRAINING]),
        ("quantisation", TINY, [*IN_FP8, FP8_TRAINING, "policy.megatron_cfg.first_last_layers_bf16=true"]),
    ],
)
def test_the_override_that_a_part_names_is_valid_and_removes_its_cause(cause, recipe, overrides):
    before = assessed(load_config(recipe, overrides))[cause]
    assert before.presence in (Presence.MEASURABLE, Presence.UNMEASURABLE) and before.override in before.note
    assert assessed(load_config(recipe, [*overrides, *before.override.split()]))[cause].presence in (
        Presence.ABSENT,
        Presence.REMOVED,
    )


@pytest.mark.parametrize(
    ("cause", "overrides"), [("routing", []), ("indexer", []), ("quantisation", [*FP8, *megatron(tp=2)])]
)
def test_the_advice_for_an_unmeasured_cause_makes_it_measurable(cause, overrides):
    before = assessed(tiny(*overrides))[cause]
    after = assessed(tiny(*overrides, *re.findall(r"\S+=true", before.note)))[cause]
    assert (before.presence, after.presence) == (Presence.UNMEASURABLE, Presence.MEASURABLE)


def test_the_indexer_matters_from_the_first_token_that_has_more_keys_than_it_selects():
    model = read_model(tiny().policy).architecture
    samples = [Sample.scoring(np.zeros(16, np.int32), np.zeros(length, np.int32)) for length in (1, 2)]
    assert [causes.indexer(tiny(), model, [s]).presence for s in samples] == [Presence.ABSENT, Presence.UNMEASURABLE]


@pytest.mark.parametrize(
    ("family", "error", "expected"),
    [("llama", 0.01, "exact=true removes it"), ("glm5.2", 0.01, "cannot remove it"), ("llama", 1e-7, "is negligible")],
)
def test_exact_mode_is_advised_only_where_it_can_help(checkpoints, family, error, expected):
    config = tiny(*on_checkpoint(checkpoints[family]), VLLM, "policy.precision=bfloat16", "cluster.gpus_per_node=1")
    assert expected in causes.rest(config, read_model(config.policy), [], error, limit=0.1).note


@pytest.mark.parametrize("section", ["router_replay", "indexer_replay"])
def test_measuring_what_is_not_recorded_is_refused(section):
    with pytest.raises(UserError, match=f"no effect while policy.{section}.enabled is false"):
        tiny(f"policy.{section}.measure_only=true")
