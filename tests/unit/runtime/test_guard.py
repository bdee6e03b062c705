from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.errors import RunError
from nemo_rl.generation.engine import Probe
from nemo_rl.losses.mismatch import as_metrics, mismatch_sums
from nemo_rl.records.trajectory import Branch, Sample
from nemo_rl.runtime.guard import Guard
from tests.support.recipes import FLAGSHIP

GUARD = Guard(step_limit=0.05, probe_limit=0.05, adapter_limit=0.5, sparse_from=2048)


def sample(logprobs):
    tokens = np.arange(len(logprobs), dtype=np.int32)
    return Sample(tokens[:2], tokens, tokens >= 0, {"sampler": np.array(logprobs, np.float32)})


@pytest.mark.parametrize("wrong", [-2.0, np.nan])
def test_thousands_of_mismatching_tokens_give_one_bounded_summary(wrong):
    with pytest.raises(RunError, match="over 5000 tokens") as caught:
        GUARD.check_step(3, [sample([-1] * 5000)], [np.full(5000, wrong)])
    assert len(str(caught.value)) < 600


def test_a_token_of_a_branch_is_named_by_its_position_on_its_path():
    tree = replace(sample([-1] * 9), branches=(Branch(8, 2),))
    with pytest.raises(RunError, match=r"The worst:\n  token 7 at position 4:"):
        GUARD.check_step(3, [tree], [-1.0 - (np.arange(9) == 7)])


def test_a_fault_beyond_index_topk_is_not_averaged_away():
    trainer = np.zeros(2096, np.float32)
    assert GUARD.check_probe(1, "engine 0", Probe(trainer + 0.01, 0), trainer) == pytest.approx(0.01)
    with pytest.raises(RunError, match="beyond index_topk"):
        GUARD.check_probe(1, "engine 0", Probe(trainer - (np.arange(2096) >= 2048), 0), trainer)


def test_the_metrics_estimate_the_divergences():
    """Tokens drawn from the sampler, in exact proportion."""
    g, p = np.array([0.5, 0.25, 0.25]), np.array([0.4, 0.4, 0.2])
    drawn = [0, 0, 1, 2]
    for estimator in ("k1", "k3"):
        sums = mismatch_sums(*(torch.tensor(np.log(own[drawn])) for own in (g, p)), estimator)
        metrics = as_metrics({name: float(total) / len(drawn) for name, total in sums.items()}, len(drawn))
        assert metrics["gen_kl_error"] == pytest.approx((g * np.log(g / p)).sum(), abs=1e-6)
    assert metrics["token_mult_prob_error"] == pytest.approx((g * np.maximum(g / p, p / g)).sum())
    assert metrics["policy_kl_error"] == pytest.approx((g * (g / p - 1 - np.log(g / p))).sum(), abs=1e-6)
    assert metrics["differing_tokens"] == 4
    assert 0 < metrics["js_divergence_error"] < metrics["gen_kl_error"]


@pytest.mark.parametrize(
    ("recipe", "limits"), [(FLAGSHIP, (0.1, 0.15)), ("grpo-qwen3.5-35b-a3b-2n8g-megatron", (0.2, 0.2))]
)
def test_the_limits_in_bfloat16(recipe, limits):
    found = Subject(recipe, []).diagnose()
    guard = Guard.of(found.recipe.config.policy, found.model.architecture)
    assert (guard.step_limit, guard.probe_limit) == limits


EXACT = Guard(0, 0, 0.5, None, exact=True)


def test_exact_mode_stops_at_one_differing_bit_and_says_where():
    trainer = np.full(5000, -1, np.float32)
    EXACT.check_step(3, [sample(trainer)], [trainer])
    assert EXACT.check_probe(1, "engine 0", Probe(trainer, 0), trainer) == 0
    sampled = np.where(np.isin(np.arange(5000), [7, 4000]), np.nextafter(trainer, 0), trainer)
    with pytest.raises(RunError, match=r"step 3 .* 2 of 5000 tokens.* position 9: sampler -0.99999994, trainer -1\."):
        EXACT.check_step(3, [sample(sampled)], [trainer])
    with pytest.raises(RunError, match=r"engine 0, .* 2 of 5000 tokens.* position 8:"):
        EXACT.check_probe(1, "engine 0", Probe(sampled, 0), trainer)


def test_in_exact_mode_the_pass_that_trains_is_judged_itself():
    GUARD.check_training_pass(3, 0.051)
    EXACT.check_training_pass(3, 0)
    with pytest.raises(RunError, match="the pass that trains"):
        EXACT.check_training_pass(3, 1e-12)


def test_a_trainer_in_fp8_has_wide_limits_beside_any_engine():
    found = Subject(FLAGSHIP, []).diagnose()
    policy = found.recipe.config.changed({"policy.megatron_cfg.fp8_cfg.enabled": True}).policy
    guard = Guard.of(policy, found.plan.model.architecture)
    assert not policy.generation.rounds_to_fp8 and (guard.step_limit, guard.probe_limit) == (0.3, 0.7)
