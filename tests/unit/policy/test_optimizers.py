"""Each optimizer against a reference, against one rank, and after a resume. With --nccl, on this machine's GPUs."""

import pytest
import torch

from tests.support.adapters import EVERYTHING, trained_adapter
from tests.support.optimizers import (
    broken_and_not,
    clipped,
    each_voters_gradients,
    in_small_pieces,
    is_for_muon,
    one_vote,
    passes_of_one_step,
    reference_weights,
    summed_in_bfloat16,
    through_layouts,
)
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, on_checkpoint, tiny
from tests.support.saving import unbroken
from tests.support.training import LEARNING, Outcome, whole, worst_error
from tests.unit.kernels.cases import IS_INTERPRETED, interpreted

pytestmark = pytest.mark.slow


def optimizer(name=None, **settings):
    return megatron(**{f"optimizer.{key}": value for key, value in (settings | {"optimizer": name}).items() if value})


MOE, DENSE, CLIP = "glm4.7-flash", "qwen2", 0.5
MTP = megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.3)
TWO_LAYERS = ["+policy.hf_config_overrides={num_hidden_layers:2,mlp_layer_types:[dense,sparse]}"]
LORA = trained_adapter(target_modules=EVERYTHING, expert_layout="shared_outer") + TWO_LAYERS
PLAIN = optimizer(use_distributed_optimizer="false")
OFFLOAD = optimizer(optimizer_cpu_offload="true", optimizer_offload_fraction=0.5)
CAUTIOUS = optimizer(cautious_weight_decay="true", decoupled_weight_decay="true")
HALF_STATE = optimizer(exp_avg_dtype="bfloat16", exp_avg_sq_dtype="bfloat16")
HALF_WIRE = megatron(distributed_data_parallel_config="{reduce_scatter_with_fp32_accumulation:true}")
HALF_BUFFERS = megatron(distributed_data_parallel_config="{grad_reduce_in_fp32:false}")
SGD = optimizer("sgd", lr=0.5, weight_decay=0.003)
AS_IN_TORCH = optimizer("muon", muon_coefficient_type="simple", muon_nesterov="true", muon_scale_mode="shape_scaling")
POLAR = optimizer("muon", muon_coefficient_type="polar_express", muon_num_ns_steps=9, muon_scale_mode="unit_rms_norm")
# The model, the optimizer, and the layouts of 4 ranks that take turns. With none, it runs on one rank only.
CASES = {
    "muon": (
        MOE,
        optimizer("muon", muon_extra_scale_factor=0.2) + MTP,
        [megatron(tp=2, ep=2, etp=2), megatron(pp=2, first=1, cp=2) + OFFLOAD, megatron(tp=2, etp=2) + PLAIN],
    ),
    "muon as in torch": (DENSE, AS_IN_TORCH, [megatron(tp=2), []]),
    "muon lora": (MOE, optimizer("muon") + LORA, [megatron(tp=2, ep=2, etp=2), megatron(pp=2, ep=2)]),
    "muon polar cautious": (DENSE, POLAR + CAUTIOUS, []),
    "sgd": (DENSE, SGD, [megatron(tp=2), megatron(pp=2)]),
    "sgd cautious without momentum": (DENSE, SGD + optimizer(sgd_momentum="0") + CAUTIOUS, []),
    "sgd lora": (DENSE, SGD + trained_adapter(), []),
    "signsgd": (DENSE, optimizer("signsgd", lr=1e-4), [megatron(tp=2), PLAIN]),
    "adam cautious": (DENSE, CAUTIOUS, [megatron(tp=2) + OFFLOAD, []]),
    "adam coupled": (DENSE, optimizer(decoupled_weight_decay="false"), []),
    "adam bfloat16 state": (DENSE, HALF_STATE, [megatron(tp=2, pp=2), PLAIN]),
}
SHARED_OUT = [name for name, (*_, layouts) in CASES.items() if layouts]
# All in bfloat16, so with master weights.
RESUMES = {
    "muon": (MOE, optimizer("muon") + CAUTIOUS + HALF_STATE + HALF_WIRE + OFFLOAD + megatron(tp=2, ep=2) + TWO_LAYERS),
    "sgd": (DENSE, optimizer("sgd") + HALF_WIRE + HALF_BUFFERS + PLAIN),
    "majority_signsgd": (DENSE, optimizer("majority_signsgd") + megatron(tp=2)),
}
# The model, the layout, and the data ranks whose samples make up each vote: for dense weights, and for experts.
VOTES = {
    "tp2 dp2": (DENSE, megatron(tp=2), [[0], [1]], None),
    "pp2 dp2 tied": (DENSE, megatron(pp=2) + PLAIN, [[0], [1]], None),
    "dp4 ep2": (MOE, megatron(ep=2), [[0], [1], [2], [3]], [[0, 1], [2, 3]]),
}
SUMS = {
    "exact": ([256.0, 1.0, 1.0, 1.0], torch.float32),
    "rounded to be sent": ([1 + 2**-10] * 4, torch.float32),
    "rounded to be kept": ([256.0, 1.0, 0.25, 0.25], torch.bfloat16),
}


@pytest.fixture(scope="module")
def runs(request, checkpoints, tmp_path_factory):
    device = "nccl" if request.config.getoption("--nccl") else "cpu"
    if device == "nccl" and torch.cuda.device_count() < 4:
        pytest.skip("needs 4 GPUs")
    model = {family: on_checkpoint(checkpoints[family]) for family in (MOE, DENSE)}
    model[DENSE] += ["+policy.hf_config_overrides={num_hidden_layers:2,layer_types:[full_attention,full_attention]}"]
    alone = {("voters", family): (each_voters_gradients, own, 4) for family, own in model.items()}
    for passes in [((0,), False), ((1,), False), ((0, 1), False), ((0, 1), IS_INTERPRETED)]:
        alone["passes", *passes] = (passes_of_one_step, [*model[DENSE], "policy.precision=bfloat16"], *passes)
    jobs = {"pieces": (in_small_pieces,)}
    for name, (family, own, layouts) in CASES.items():
        alone["alone", name] = (unbroken, model[family] + own, len(layouts) or 3)
        turns = [model[family] + own + layout for layout in layouts]
        jobs["shared out", name] = (through_layouts, turns, tmp_path_factory.mktemp("layouts"))
    for name, (family, own) in RESUMES.items():
        overrides = [*model[family], *own, "policy.precision=bfloat16"]
        jobs["resume", name] = (broken_and_not, overrides, tmp_path_factory.mktemp("resume"))
    for name, (family, layout, *_) in VOTES.items():
        jobs["vote", name] = (one_vote, model[family] + layout + optimizer("majority_signsgd", weight_decay="0"))
    for name, arguments in SUMS.items():
        jobs |= {(name, is_sharded): (summed_in_bfloat16, *arguments, is_sharded) for is_sharded in (False, True)}
    jobs["a later update"] = (summed_in_bfloat16, *SUMS["rounded to be sent"], False, 1)
    jobs["half wire"] = (through_layouts, [model[DENSE] + HALF_WIRE + megatron(tp=2)], tmp_path_factory.mktemp("wire"))
    return on_ranks(1, alone, device) | on_ranks(4, jobs, device)


def on_one_rank(runs, name):
    ((start, *records),) = runs["alone", name]
    return whole([start]), [Outcome.of([record]) for record in records]


def on_four_ranks(runs, name):
    return [Outcome.of(records) for records in zip(*runs["shared out", name], strict=True)]


def distance(actual, expected, start):
    """The worst tensor's error, relative to its move. A mask or a sign near 0 may go either way, so not by element."""
    moved = (name for name in expected if not torch.equal(actual[name].double(), expected[name].double()))
    errors = (float((actual[name] - expected[name]).norm() / (start[name] - expected[name]).norm()) for name in moved)
    return max(errors, default=0)


@pytest.mark.parametrize(("name", "ranks"), [(name, 1) for name in CASES] + [(name, 4) for name in SHARED_OUT])
def test_the_update_is_the_references_for_the_same_gradients(runs, name, ranks):
    start, outcomes = on_one_rank(runs, name)
    outcomes = outcomes if ranks == 1 else on_four_ranks(runs, name)
    config = tiny(*LEARNING, *CASES[name][1]).policy.megatron_cfg.optimizer
    expected = reference_weights(config, start, outcomes, CLIP)
    assert distance(outcomes[-1].weights, expected, start) < (5e-3 if "bfloat16" in name else 2e-3)


def test_muon_is_torchs_up_to_its_bfloat16(runs):
    start, outcomes = on_one_rank(runs, "muon as in torch")
    matrices = {name: weight.clone() for name, weight in start.items() if is_for_muon(name, weight)}
    muon = torch.optim.Muon(matrices.values(), lr=1e-2, weight_decay=0.1)
    for outcome in outcomes:
        for name, weight in matrices.items():
            weight.grad = clipped(outcome, name, CLIP)
        muon.step()
    assert distance(outcomes[-1].weights, matrices, start) < 0.15


@pytest.mark.parametrize("name", SHARED_OUT)
def test_four_ranks_that_change_their_layout_update_as_one_does(runs, name):
    start, expected = on_one_rank(runs, name)
    actual = on_four_ranks(runs, name)
    assert distance(actual[-1].weights, expected[-1].weights, start) < 1e-3


@pytest.mark.parametrize("name", SHARED_OUT)
def test_check_counts_each_ranks_state_exactly(runs, name):
    actual, predicted = zip(*(record["held"] for rank in runs["shared out", name] for record in rank), strict=True)
    assert actual == predicted


@pytest.mark.parametrize("name", RESUMES)
def test_a_resume_and_a_skipped_update_change_no_bit(runs, name):
    for expected, actual in runs["resume", name]:
        assert all(torch.equal(*pair) for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize("name", VOTES)
def test_a_weight_moves_against_the_sign_that_most_replicas_have(runs, name):
    family, _, dense, experts = VOTES[name]
    ((start, voters),) = runs["voters", family]
    start, voters = whole([start]), [whole([own]) for own in voters]
    (norm,), weights = {norm for norm, _ in runs["vote", name]}, whole(own for _, own in runs["vote", name])
    squares, checked = 0, 0
    for key in voters[0]:
        gradients = torch.stack(
            [sum(voters[i][key] for i in own) for own in (experts if ".experts." in key else dense)]
        )
        is_clear = ((gradients.abs() > 1e-6) | (gradients == 0)).all(0)  # rounding decides the sign of the rest
        expected = start[key] - 1e-2 * gradients.sign().sum(0).sign()
        torch.testing.assert_close(weights[key][is_clear], expected[is_clear])
        squares, checked = squares + gradients.square().sum(), checked + is_clear.sum()
    assert norm == pytest.approx(float(squares) ** 0.5, rel=1e-5)
    assert checked > 0.95 * sum(map(torch.numel, voters[0].values()))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_gradients_that_travel_in_bfloat16_are_summed_in_float32_without_bias(runs, is_sharded):
    assert all(own.eq(259).all() for own in runs["exact", is_sharded])  # bfloat16 has 258 and 260
    for name in ("rounded to be sent", "rounded to be kept"):
        ranks = runs[name, is_sharded]
        assert is_sharded or all(torch.equal(own, ranks[0]) for own in ranks)
        sums = torch.cat(ranks) if is_sharded else ranks[0]
        assert abs(sums.mean() - sum(SUMS[name][0])) < 4 * sums.std() / len(sums) ** 0.5


def test_each_rank_and_update_rounds_with_noise_of_its_own(runs):
    first, later = runs["rounded to be sent", False][0], runs["a later update"][0]
    assert len(first.unique()) == 5 and not torch.equal(first, later)


def test_a_models_gradients_arrive_with_bfloat16s_error(runs):
    actual, expected = Outcome.of([rank[0] for rank in runs["half wire"]]), on_one_rank(runs, "sgd")[1][0]
    assert 1e-4 < worst_error(actual.gradients, expected.gradients)[0] < 2e-2


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=interpreted)])
def test_the_passes_before_a_step_are_summed_in_float32(runs, is_fused):
    first, second = (whole([runs["passes", (voter,), False][0][0]]) for voter in (0, 1))
    ((both, launches),) = runs["passes", (0, 1), is_fused]
    assert bool(launches) == is_fused
    torch.testing.assert_close(whole([both]), {name: first[name] + second[name] for name in first}, rtol=0, atol=0)
