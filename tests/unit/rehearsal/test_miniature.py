import itertools
import re

import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.config.paths import CONFIGS
from nemo_rl.config.problems import RecipeError
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.models.model import read_model
from nemo_rl.planning.plan import make_plan
from nemo_rl.planning.policy import PolicyLayout
from nemo_rl.rehearsal.miniature import shrink
from nemo_rl.rehearsal.passes import layout_keys, passes
from nemo_rl.rehearsal.run import rehearse
from tests.support.recipes import FLAGSHIP, NEMO_RL, TINY, failure, run


def changes_of_kind(model):
    kinds = [
        (bool(model.experts_in(n)), bool(model.indexer and n in model.indexer.layers)) for n in range(model.num_layers)
    ]
    return {(a, b) for a, b in itertools.pairwise([None, *kinds]) if a != b}


@pytest.mark.parametrize("path", sorted(CONFIGS.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_miniature_keeps_the_family_the_layer_pattern_the_loss_and_each_axis(path, tmp_path):
    found = Subject(str(path)).diagnose()
    real, plan = found.recipe.config, found.plan
    small = real.changed(shrink(real, plan, tmp_path, offline=True).changes)
    model = read_model(small.policy)
    assert model.hf_config["model_type"] == plan.model.hf_config["model_type"] and model.parameters < 1e6
    assert Tokenizer(small.policy.tokenizer, None).size == model.architecture.vocab_size
    assert changes_of_kind(model.architecture) == changes_of_kind(plan.model.architecture)
    assert (small.loss_fn, small.policy.generation.colocated.enabled) == (real.loss_fn, plan.colocated)
    layouts = [
        make_plan(small.changed(layout_keys(axes, model.architecture, True))).policy for axes in passes(plan.policy)
    ]
    assert {name for own in layouts for name, size in own.axes.items() if size == 2} >= {
        name for name, size in plan.policy.axes.items() if size > 1
    }


def test_any_axes_are_covered_by_valid_launches_of_four_ranks():
    for tp, pp, cp, dp, ep, etp in itertools.product([1, 4], repeat=6):
        layout = PolicyLayout(tp * pp * cp * dp, tp, cp, ep, etp, (range(1),) * pp)
        launches = passes(layout)
        assert {name for name, size in layout.axes.items() if size > 1} <= set().union(*launches) and launches[1:]
        for axes in launches:
            dense = [name for name in axes if "E" not in name]
            assert len(dense) <= 2 and len(axes) - len(dense) <= len(set(dense) - {"PP"})


def test_a_chat_template_that_does_not_render_fails(tmp_path):
    found = Subject(
        FLAGSHIP, ["policy.tokenizer.chat_template='{% for m in messages %}{{ m.a.b }}{% endfor %}'"]
    ).diagnose()
    with pytest.raises(RecipeError, match=r"chat template .* has no attribute 'a'"):
        rehearse(found.recipe.config, found.plan, offline=True, keep=None)


@pytest.mark.slow
def test_the_flagship_rehearses_offline(tmp_path):
    result = run([*NEMO_RL, "rehearse", "--config", FLAGSHIP, "--offline", "--keep", tmp_path / "kept"])
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Training at TP 2 x PP 2 x EP 2, then DP 2 x EP 2" in result.stdout and "Resumed from" in result.stdout
    assert re.search(r"(?s)Proved:.*Replaced:.*generated sums.*Only GPUs can show:.*passed", result.stdout)
    assert list((tmp_path / "kept" / "export").glob("*.safetensors"))


@pytest.mark.slow
def test_a_reward_that_raises_fails(tmp_path):
    reward = "env.letters.reward=tests.support.rewards.always_raises"
    arguments = [*NEMO_RL, "rehearse", "--config", TINY, "--keep", tmp_path / "kept", reward]
    assert "ZeroDivisionError: no reward today" in failure(arguments)
