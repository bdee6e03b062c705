"""Each divergence and its gradient: against transformers in float64, and at several layouts against one rank."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from nemo_rl.losses.distillation import divergences
from nemo_rl.policy.layers.distributions import Distributions
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.records.sampling import Sampling
from tests.support.distillation import distil, distillation_samples, layout_of, taught_by
from tests.support.models import FAMILIES, gradients_by_stored_name, write_checkpoint
from tests.support.ranks import on_ranks
from tests.support.recipes import lora, megatron, on_checkpoint
from tests.support.training import SAMPLING, total, whole, worst_error

K, WEIGHT, SHARE = 5, 3.0, 0.3
FORWARD_SHARES = {"reverse": 0, "forward": 1, "mixed": SHARE}


def variant(over, kind, by_token=True):
    own = {"kl_over": over, "kl_type": kind, "topk_logits_k": K, "kl_weight": WEIGHT, "mixed_kl_weight": SHARE}
    return {f"on_policy_distillation.{key}": value for key, value in own.items()} | {
        "loss_fn.token_level_loss": by_token
    }


EACH_METHOD = [("sampled_token", "reverse", True), ("top_k", "mixed", True), ("vocabulary", "mixed", True)]
ALL = [*EACH_METHOD, ("top_k", "forward", False), ("top_k", "reverse", True)]
ALL += [("vocabulary", "forward", True), ("vocabulary", "reverse", False)]


@pytest.fixture(scope="module")
def folders(checkpoints, tmp_path_factory):
    """The policy and its teachers: three families, two widths, and a tied head."""
    narrow = tmp_path_factory.mktemp("narrow")
    write_checkpoint(FAMILIES["qwen2"] | {"hidden_size": 32, "num_hidden_layers": 2}, narrow)
    return checkpoints["qwen3"], checkpoints["glm5.2"], narrow


@pytest.fixture(scope="module")
def recipe(folders):
    """Its chunks make several slices of a rank's vocabulary."""
    return [*on_checkpoint(folders[0]), *taught_by(*folders[1:]), "policy.logprob_chunk_size=7"]


def job(overrides, cases, *more):
    return distil, overrides, {case: variant(*case) for case in cases}, *more


def outcome(ranks, case):
    return total(own[case][0] for own in ranks).statistics, whole(own[case][1] for own in ranks)


@pytest.fixture(scope="module", params=["cpu", pytest.param("nccl", marks=pytest.mark.gpu)])
def one_rank(request, recipe):
    rounded = ["policy.precision=bfloat16", "loss_fn.use_importance_sampling_correction=false"]  # the same loss
    jobs = {
        "plain": job(recipe, ALL),
        "nucleus": job(recipe, EACH_METHOD, 3, Sampling(SAMPLING.temperature, top_p=0.5)),
        # Rounding would change which keys and experts the GLM chooses.
        "bfloat16": job([*recipe, *rounded, *layout_of("letters", precision="float32")], EACH_METHOD),
    }
    return on_ranks(1, jobs, request.param)


def distribution(model, sample):
    ids = torch.tensor([*sample.prompt, *sample.response])
    logits = model(ids[None], use_cache=False).logits[0, len(sample.prompt) - 1 : -1]
    return (logits.double() / SAMPLING.temperature).log_softmax(1)[sample.loss_mask]


@pytest.fixture(scope="module")
def reference(folders):
    """The policy, and for each sample its distributions and its teacher's."""
    student, *teachers = (
        AutoModelForCausalLM.from_pretrained(own, dtype=torch.float64, experts_implementation="eager")
        for own in folders
    )
    samples = distillation_samples()
    with torch.no_grad():
        theirs = [distribution(teachers[sample.columns["environment"]], sample) for sample in samples]
    return student, [(own, distribution(student, own), other) for own, other in zip(samples, theirs, strict=True)]


def by_definition(sample, ours, theirs, over, kind):
    """For each target: the divergence, and a term whose gradient is the loss's."""
    tokens = torch.tensor(sample.response[sample.loss_mask]).long()[:, None]
    chosen = ours.gather(1, tokens)[:, 0]
    ratio, advantage = (chosen - chosen.detach()).exp(), float(sample.columns["advantage"])
    if over == "sampled_token":
        kl = (chosen - theirs.gather(1, tokens)[:, 0]).detach()
        return kl, (WEIGHT * kl - advantage) * ratio
    q, p = ours.exp(), theirs.exp()
    if over == "top_k":
        tops = (own.gather(1, theirs.topk(K).indices) for own in (q, p))
        q, p = (torch.cat([own, 1 - own.sum(1, keepdim=True)], 1) for own in tops)
    kl = FORWARD_SHARES[kind] * (p * (p / q).log()).sum(1) + (1 - FORWARD_SHARES[kind]) * (q * (q / p).log()).sum(1)
    return kl, WEIGHT * kl - advantage * ratio


@pytest.mark.parametrize("case", ALL, ids=str)
def test_a_divergence_beside_a_reward_matches_transformers(one_rank, reference, case):
    (over, kind, by_token), (student, scored) = case, reference
    kls, terms = zip(*(by_definition(*own, over, kind) for own in scored), strict=True)
    loss = torch.cat(terms).mean() if by_token else torch.stack([own.mean() for own in terms]).mean()
    student.zero_grad()
    loss.backward(retain_graph=True)
    statistics, gradients = outcome(one_rank["plain"], case)
    assert statistics["teacher_kl"] == pytest.approx(torch.cat(kls).mean().item(), rel=1e-5)
    assert statistics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    error, name = worst_error(gradients, gradients_by_stored_name(student))
    assert error < 1e-4, name


@pytest.mark.parametrize("case", EACH_METHOD, ids=str)
def test_a_nucleus_changes_no_divergence_and_bfloat16_changes_it_a_little(one_rank, case):
    (plain, exact), (nucleus, _), (rounded, gradients) = (outcome(ranks, case) for ranks in one_rank.values())
    assert nucleus["teacher_kl"] == pytest.approx(plain["teacher_kl"], abs=1e-5)
    assert 0 < abs(rounded["teacher_kl"] - plain["teacher_kl"]) < 0.01 and worst_error(gradients, exact)[0] < 0.1


def assert_alike(ranks, single):
    for case in EACH_METHOD:
        (statistics, gradients), (expected, of_one) = outcome(ranks, case), outcome(single, case)
        assert statistics == pytest.approx(expected, rel=1e-4, abs=1e-5), case
        error, name = worst_error(gradients, of_one)
        assert error < 1e-4, (case, name)


@pytest.mark.parametrize(
    "layout",
    [
        [*megatron(tp=2, cp=2), *layout_of("letters", pp=2, ep=2), *layout_of("more", tp=2, cp=2)],
        pytest.param(
            [*megatron(pp=2), *layout_of("letters", tp=2, cp=2, ep=4), *layout_of("more", tp=2, pp=2)],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["tp2 cp2, from pp2 dp2 ep2 and tp2 cp2", "pp2 dp2, from tp2 cp2 ep4 and tp2 pp2"],
)
def test_a_layout_matches_one_rank(one_rank, recipe, layout):
    assert_alike(on_ranks(4, {"": job([*recipe, *layout], EACH_METHOD)})[""], one_rank["plain"])


@pytest.mark.slow
def test_an_adapted_head_matches_one_rank_when_some_ranks_have_no_targets(recipe):
    """Three short samples leave data ranks with empty micro-batches, and context ranks without a teacher's tokens."""
    adapted = [*recipe, *lora(target_modules="[lm_head,o_proj]", lora_B_init_method="normal")]
    single = on_ranks(1, {"": job(adapted, EACH_METHOD, 1)})[""]
    layouts = [[*megatron(tp=2, cp=2), *layout_of("more", tp=2, cp=2)], []]
    for ranks in on_ranks(4, {n: job([*adapted, *own], EACH_METHOD, 1) for n, own in enumerate(layouts)}).values():
        assert_alike(ranks, single)


def test_confident_models_that_disagree_keep_exact_divergences():
    """In float32, all but the likeliest token have a probability that is lost beside 1."""
    logits = torch.tensor([[40.0, 0, 1, 2, 3, -200], [0, 1, 2, 3, 4, 150]])
    states, identity = logits.clone().requires_grad_(), torch.eye(6)
    ours, theirs = (Distributions(own, identity, 1.0, Axis(), chunk=1) for own in (states, logits.flip(0)))
    exact = [own.double().log_softmax(1) for own in (logits, logits.flip(0))]
    full = ours.divergences(theirs.states, identity)
    torch.testing.assert_close(full, divergences(*exact), check_dtype=False, rtol=1e-5, atol=0)
    tokens = theirs.top_k(5)  # with one token left over, nothing is merged
    coarse = divergences(ours.top_k_logprobs(tokens), theirs.top_k_logprobs(tokens))
    torch.testing.assert_close(coarse, full)
    torch.testing.assert_close(*(torch.autograd.grad(sum(own).sum(), states) for own in (coarse, full)))
