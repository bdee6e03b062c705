"""The critic's values, loss and gradients: against float64, and every axis against one rank."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from nemo_rl.algorithms.ppo import with_critic
from nemo_rl.config import load_config
from nemo_rl.config.schema.ppo import ValueLossConfig
from nemo_rl.losses.objective import Objective
from nemo_rl.losses.value import ValueLoss
from nemo_rl.models.table import HEAD, SCORE_HEAD
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.critic.trainers import build_critic
from nemo_rl.policy.trainer import Trainer
from nemo_rl.records.sampling import Sampling
from nemo_rl.runtime.specs import policy_spec
from tests.support.adapters import Float64, trained_adapter
from tests.support.models import gradients_by_stored_name, random_samples
from tests.support.ranks import TIMEOUT, on_ranks
from tests.support.recipes import megatron, on_checkpoint
from tests.support.training import Rank, total, whole, worst_error

pytestmark = pytest.mark.slow
SCALE, CLIP = 0.4, 0.2


def batch():
    rng = np.random.default_rng(0)

    def columns(count):
        named = {name: rng.normal(size=count) / 2 for name in ("returns", "old_values", "advantage")}
        return named | {"sampler": np.full(count, -5.0), "old": rng.uniform(-6, -4, count), "positive": 0.0}

    return [replace(sample, columns=columns(sample.loss_mask.sum())) for sample in random_samples(0, groups=3)]


def as_rank(trainer, spec):
    rank = Rank.__new__(Rank)
    rank.trainer, rank.spec = trainer, spec
    return rank


def both_passes(device, overrides):
    """The policy's gradients wait through the critic's pass, so that one which disturbed them would show."""
    config = load_config("ppo-glm5.2-tiny-1n0g-megatron", [f"cluster.cpu_ranks={dist.get_world_size()}", *overrides])
    spec = with_critic(policy_spec(config, plan := make_plan(config)), config, plan, tokenizer=None)
    policy = as_rank(Trainer(spec, device, TIMEOUT), spec)
    critic = as_rank(build_critic(spec, policy.trainer, TIMEOUT), spec.critic)
    head = [shard for shard in critic.trainer.shards if shard.weight.name == SCORE_HEAD]
    assert not any(shard.data.any() for shard in head if shard.is_kept is not False)
    for shard in critic.trainer.optimizer.loading(head):
        shard.data.copy_(torch.linspace(-0.1, 0.1, shard.size))
    samples = batch()
    tokens = sum(sample.loss_mask.sum() for sample in samples)
    objective = Objective(config.loss_fn, tokens, len(samples), 0)
    of_policy = policy.trainer.forward_backward(policy.share(samples), Sampling(), objective)
    with critic.trainer.active():
        loss = ValueLoss(ValueLossConfig(scale=SCALE, cliprange=CLIP), tokens)
        of_critic = critic.trainer.forward_backward(critic.share(samples), Sampling(), loss)
        critic.trainer.optimizer.reduce_gradients()
        result = {"critic": (of_critic, critic.gradients(), critic.weights())}
    policy.trainer.optimizer.reduce_gradients()
    return result | {"policy": (of_policy, policy.gradients(), policy.weights())}


def outcome(ranks, role):
    passes, gradients, weights = zip(*(rank[role] for rank in ranks), strict=True)
    return total(passes).statistics, whole(gradients), whole(weights)


def in_float64(role, model, head):
    """The loss, token by token, and the share of tokens at which the clipped term is the larger."""
    losses, clipped = [], []
    for sample in batch():
        ids = torch.tensor([*sample.prompt, *sample.response])
        outputs = model(ids[None], output_hidden_states=True)
        for label, place in enumerate(len(sample.prompt) + np.flatnonzero(sample.loss_mask)):
            own = {name: float(column[label]) for name, column in sample.columns.items() if name != "positive"}
            if role == "critic":
                value = outputs.hidden_states[-1][0, place - 1] @ head[0]
                near = own["old_values"] + (value - own["old_values"]).clamp(-CLIP, CLIP)
                terms = [SCALE / 2 * (guess - own["returns"]) ** 2 for guess in (value, near)]
            else:
                ratio = (outputs.logits[0, place - 1].log_softmax(0)[ids[place]] - own["old"]).exp()
                terms = [-own["advantage"] * guess for guess in (ratio, ratio.clamp(0.8, 1.2))]
            clipped.append(bool(terms[1] > terms[0] + 1e-12))
            losses.append(terms[clipped[-1]])
    return torch.stack(losses).mean(), np.mean(clipped)


def test_both_kinds_of_critic_and_their_policies_have_float64s_loss_and_gradients(checkpoints):
    folder = checkpoints["deepseek-v3"]
    kinds = {"own": megatron(freeze_moe_router="false"), "shared": trained_adapter()}
    kinds["shared"].append("value.megatron_cfg.peft={dim:2,alpha:6,exclude_modules:[o_proj]}")
    jobs = {kind: (both_passes, on_checkpoint(folder) + keys) for kind, keys in kinds.items()}
    for kind, ranks in on_ranks(1, jobs).items():
        for role in ("critic", "policy"):
            statistics, gradients, weights = outcome(ranks, role)
            head = weights.pop(SCORE_HEAD).double().requires_grad_() if role == "critic" else None
            if kind == "shared":
                model = Float64(folder, weights)
            else:
                model = AutoModelForCausalLM.from_pretrained(
                    folder, dtype=torch.float64, experts_implementation="eager"
                )
            loss, clipped = in_float64(role, model, head)
            loss.backward()
            if kind == "shared":
                expected = {
                    name: torch.zeros_like(f) if f.grad is None else f.grad for name, f in model.factors.items()
                }
            else:
                expected = gradients_by_stored_name(model)
            if role == "critic":
                expected = {name: own for name, own in expected.items() if name != HEAD} | {SCORE_HEAD: head.grad}
                assert statistics["vf_clipfrac"] == pytest.approx(clipped)
            assert 0.1 < clipped < 0.9
            assert statistics["loss"] == pytest.approx(loss.item(), rel=1e-4), (kind, role)
            assert worst_error(gradients, expected)[0] < 1e-4, (kind, role)


def of_critic(**axes):
    return [key.replace("policy.", "value.") for key in megatron(**{"tp": 1, "cp": 1, "ep": 1, "pp": 1} | axes)]


OWN = {
    "critic pp2 dp2 beside tp2 cp2 ep2": megatron(tp=2, cp=2, ep=2) + of_critic(pp=2),
    "critic tp2 cp2 ep2 beside pp2 dp2": megatron(pp=2) + of_critic(tp=2, cp=2, ep=2),
}
SHARED = {"tp2 cp2 ep2": megatron(tp=2, cp=2, ep=2), "pp2 dp2": megatron(pp=2)}


@pytest.mark.parametrize("shares_base", [False, pytest.param(True, marks=pytest.mark.nightly)])
def test_every_axis_gives_one_ranks_loss_and_gradients(checkpoints, shares_base):
    model = on_checkpoint(checkpoints["glm5"]) + trained_adapter() * shares_base
    (alone,) = on_ranks(1, {"alone": (both_passes, model)}).values()
    jobs = {name: (both_passes, model + keys) for name, keys in (SHARED if shares_base else OWN).items()}
    for name, ranks in on_ranks(4, jobs).items():
        for role in ("critic", "policy"):
            (statistics, gradients, _), (expected, expected_gradients, _) = outcome(ranks, role), outcome(alone, role)
            assert statistics == pytest.approx(expected, rel=1e-4, abs=1e-6), (name, role)
            assert worst_error(gradients, expected_gradients)[0] < 1e-4, (name, role)
