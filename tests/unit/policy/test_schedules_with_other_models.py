"""Interleaving and FSDP with a critic, with teachers, with other families and with Muon, against one rank."""

import pytest

from tests.support.distillation import distil, layout_of, taught_by
from tests.support.ranks import on_ranks
from tests.support.recipes import FSDP, SMALL_BUCKETS, megatron, on_checkpoint
from tests.support.training import Outcome, two_updates, whole, worst_error
from tests.unit.policy.test_critic import both_passes, outcome

pytestmark = [pytest.mark.slow, pytest.mark.nightly]
LAYOUTS = {"fsdp": FSDP, "interleaved": megatron(pp=2, vp=2) + SMALL_BUCKETS}
MUON = megatron(optimizer="{optimizer:muon}")


@pytest.fixture(scope="module")
def runs(checkpoints):
    llama = on_checkpoint(checkpoints["llama"])
    teachers = taught_by(checkpoints["qwen2"], checkpoints["qwen3"])

    def jobs(layout, of_teacher=()):
        return {
            "critic": (both_passes, llama + layout),
            "teachers": (distil, [*llama, *teachers, *layout, *of_teacher], {"plain": {}}),
            "muon": (two_updates, llama + MUON + layout),
            "qwen3.5": (two_updates, on_checkpoint(checkpoints["qwen3.5"]) + layout),
        }

    spread = {name: on_ranks(2, jobs(own, layout_of("letters", pp=2, vp=2))) for name, own in LAYOUTS.items()}
    return spread | {"alone": on_ranks(1, jobs([]))}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("role", ["critic", "policy"])
def test_a_critic_and_its_policy_have_one_ranks_gradients(runs, layout, role):
    actual, expected = (outcome(runs[name]["critic"], role)[1] for name in (layout, "alone"))
    assert worst_error(actual, expected)[0] < 1e-4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_student_has_one_ranks_gradients(runs, layout):
    actual, expected = (whole(rank["plain"][1] for rank in runs[name]["teachers"]) for name in (layout, "alone"))
    assert worst_error(actual, expected)[0] < 1e-4


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("job", ["muon", "qwen3.5"])
def test_two_updates_are_one_ranks_and_memory_is_as_predicted(runs, layout, job):
    actual, expected = (Outcome.of([rank[2] for rank in runs[name][job]]) for name in (layout, "alone"))
    assert worst_error(actual.weights, expected.weights, whole([runs["alone"][job][0]["start"]]))[0] < 1e-3
    assert all(rank["held"][0] == rank["held"][1] for rank in runs[layout][job])
