"""What `check` makes of `cp_comm_type`."""

import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.verdict import judge
from nemo_rl.planning.activations import Pass
from nemo_rl.planning.context import CP_COMM, cp_comm_in
from nemo_rl.planning.hardware import GPUS
from tests.support.recipes import TINY, megatron, on_checkpoint


def subject(checkpoint, ranks, **settings):
    return Subject(TINY, (*on_checkpoint(checkpoint), f"cluster.cpu_ranks={ranks}", *megatron(**settings)))


@pytest.mark.parametrize(
    ("family", "ranks", "asked", "used", "warning"),
    [
        ("qwen3", 2, "null", "all_gather", None),
        ("qwen3", 2, "allgather", "all_gather", None),
        ("qwen3", 4, "a2a", "a2a", None),
        ("qwen3", 3, "p2p", "p2p", None),
        ("qwen3", 3, "a2a", "p2p", "TP 1 x CP 3 does not divide the model's 4 heads"),
        ("qwen3", 2, "a2a+p2p", "a2a", "no hierarchy"),
        ("qwen3", 2, "[p2p,a2a,a2a,a2a]", "p2p", None),
        ("glm5.2", 2, "p2p", "all_gather", "Sparse attention"),
        ("glm5.2", 1, "p2p", "all_gather", None),
    ],
)
def test_each_of_megatrons_values_passes_and_another_way_is_a_warning(checkpoints, family, ranks, asked, used, warning):
    verdict = judge(subject(checkpoints[family], ranks, cp=ranks, cp_comm_type=asked), GPUS["H100"])
    found, causes = verdict.diagnosis, [own.cause for own in verdict.warnings if own.key == CP_COMM]
    assert verdict.ok and cp_comm_in(found.recipe.config.policy.megatron_cfg, found.plan.model.architecture, 0) == used
    assert [warning in cause for cause in causes] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen3", {"cp": 2, "cp_comm_type": "[a2a,p2p]"}, "The list has 2 entries, and the model has 4 layers."),
        ("qwen3.5", {"cp": 3, "tp": 2}, "a tensor rank has 4 of them"),
    ],
)
def test_what_cannot_run_is_refused(checkpoints, family, settings, cause):
    (error,) = subject(checkpoints[family], 6, **settings).diagnose().errors
    assert cause in error.cause


@pytest.mark.parametrize("family", ["qwen3", "glm4.7-flash"])
def test_only_gathering_grows_with_the_context_ranks(checkpoints, family):
    def peak(comm, ranks):
        found = subject(checkpoints[family], ranks, cp=ranks, cp_comm_type=comm).diagnose()
        config, plan = found.recipe.config.policy, found.plan
        one = Pass(plan.model.architecture, config, plan.policy, 0, 65_536 * ranks, filters=False)
        return one._blocks(0)["core_attn"].kept

    assert peak("all_gather", 4) > 1.2 * peak("all_gather", 2) > peak("p2p", 4) == peak("p2p", 2)
    assert peak("p2p", 4) < peak("a2a", 4) < peak("all_gather", 4)
