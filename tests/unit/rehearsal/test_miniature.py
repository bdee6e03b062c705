import itertools
import re

import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.rehearsal.gpus import exercised
from nemo_rl.checking.rehearsal.miniature import shrink
from nemo_rl.checking.rehearsal.passes import layout_keys, passes
from nemo_rl.checking.rehearsal.run import launches_of, rehearse
from nemo_rl.config.conflicts import find_conflicts
from nemo_rl.config.paths import CONFIGS
from nemo_rl.config.problems import RecipeError
from nemo_rl.data.examples import load_examples
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.errors import UserError
from nemo_rl.models.model import read_model
from nemo_rl.planning.plan import make_plan
from nemo_rl.planning.policy import PolicyLayout
from tests.support import one_process
from tests.support.recipes import FLAGSHIP, NEMO_RL, TINY, run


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
    assert (small.loss_fn, small.policy.generation.colocated.enabled) == (
        real.loss_fn,
        real.policy.generation.colocated.enabled,
    )
    layouts = [
        make_plan(small.changed(layout_keys(axes, model.architecture, True))).policy for axes in passes(plan.policy)
    ]
    assert {name for own in layouts for name, size in own.axes.items() if size == 2} >= {
        name for name, size in plan.policy.axes.items() if size > 1
    }


def engine_axes(config, plan):
    vllm = config.policy.generation.vllm_cfg
    sizes = (
        vllm.tensor_parallel_size,
        vllm.pipeline_parallel_size,
        vllm.expert_parallel_size,
        plan.engines.data_parallel_size,
    )
    return [size > 1 for size in sizes]


@pytest.mark.parametrize(
    "path", sorted(own for own in CONFIGS.rglob("*.yaml") if "n0g" not in own.name), ids=lambda path: path.stem
)
def test_on_any_number_of_gpus_a_miniature_keeps_the_engine_its_heads_and_each_axis(path, tmp_path):
    found = Subject(str(path)).diagnose()
    real, plan = found.recipe.config, found.plan
    small = real.changed(shrink(real, plan, tmp_path, offline=True, on_gpus=True).changes)
    for gpus in (1, 3, 8):
        launches = list(launches_of(plan, small, gpus))
        for config, own in launches:
            assert config.cluster.gpus_per_node <= gpus and (gpus < 8 or config.cluster.ranks_per_gpu == 1)
            assert engine_axes(config, own) == engine_axes(real, plan) and own.colocated == plan.colocated
            assert not list(find_conflicts(config))
        axes = [{name for name, size in own.policy.axes.items() if size > 1} for _, own in [(real, plan), *launches]]
        assert axes[0] <= set().union(*axes[1:])
        assert not re.search(r"(?m)   no(, then no)*$", exercised((real, plan), launches))
    assert own.model.architecture.attention.value_dim == plan.model.architecture.attention.value_dim
    assert (config.policy.generation.backend, config.policy.precision) == (real.policy.generation.backend, "bfloat16")
    assert own.model.parameters < 4e8


def test_a_rehearsal_on_gpus_needs_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = Subject(FLAGSHIP).diagnose()
    with pytest.raises(UserError, match="shows no NVIDIA GPU"):
        rehearse(found.recipe.config, found.plan, offline=True, keep=None, on_gpus=True)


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
@pytest.mark.nightly
def test_the_flagship_rehearses_offline(tmp_path):
    result = run([*NEMO_RL, "rehearse", "--config", FLAGSHIP, "--offline", "--keep", tmp_path / "kept"])
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Training at TP 2 x PP 2 x EP 2, then DP 2 x EP 2" in result.stdout and "Resumed from" in result.stdout
    assert re.search(r"(?s)Proved:.*Replaced:.*generated sums.*Only GPUs can show:.*passed", result.stdout)
    assert list((tmp_path / "kept" / "export").glob("*.safetensors"))


@pytest.mark.slow
def test_a_reward_that_raises_fails(tmp_path):
    reward = "env.letters.reward=tests.support.rewards.always_raises"
    result = one_process.run(
        "rehearse", "--config", TINY, "--in-process", "--keep", tmp_path / "kept", reward, status=1
    )
    assert "ZeroDivisionError: no reward today" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_the_flagship_rehearses_in_one_process():
    output = one_process.run("rehearse", "--config", FLAGSHIP, "--offline", "--in-process").stdout
    assert "Training at one rank, then one rank" in output and "Resumed from" in output and "passed" in output


def test_offline_training_and_validation_get_different_prompts(tmp_path):
    found = Subject("dapo-glm5.2-8n8g-megatron-lora").diagnose()
    real = found.recipe.config
    splits = load_examples(real.changed(shrink(real, found.plan, tmp_path, offline=True).changes))
    assert len(splits.train) == len(splits.validation) > 0


def test_shards_are_rehearsed_on_and_absent_rows_take_their_template_with_them(tmp_path):
    (tmp_path / "part-1.csv").write_text("q,c,output\na,b,c\n")
    found = Subject(TINY).diagnose()
    keys = {"prompt_template": "{q}{c}", "system_prompt": "d", "env_name": "letters"}
    sources = [{"data_path": path} | keys for path in (f"{tmp_path}/part-*.csv", "org/absent")]
    real = found.recipe.config.changed({"data.train": sources})
    rows = load_examples(real.changed(shrink(real, found.plan, tmp_path, offline=True).changes)).train
    assert [[message["content"] for message in rows[n].messages] for n in (0, 1)] == [
        ["d", "ab"],
        ["d", "What is 2 + 2?"],
    ]
