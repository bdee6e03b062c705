"""An optimizer's keys: their conflicts, the memory that they imply, and changing them on a resume."""

import json
from dataclasses import replace

import pytest

from nemo_rl.checking.resources import checkpoint_bytes
from nemo_rl.checkpointing.changes import check_changes
from nemo_rl.checkpointing.checkpoint import Checkpoint, Progress
from nemo_rl.config import load_config
from nemo_rl.config.problems import RecipeError
from nemo_rl.config.recipe import load_recipe
from nemo_rl.models.model import read_model
from nemo_rl.models.table import EMBEDDING, HEAD, Weight
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.memory import estimate_memory
from nemo_rl.planning.parameters import is_matrix
from nemo_rl.planning.plan import make_plan
from tests.support.recipes import ROOT, TINY, lora, megatron, tiny

FORMAT_1 = Checkpoint(ROOT / "tests" / "fixtures" / "format_1" / "step_2")
HALF_WIRE = megatron(distributed_data_parallel_config="{reduce_scatter_with_fp32_accumulation:true}")


def optimizer(settings):
    return megatron(optimizer=f"{{optimizer:{settings}}}")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (optimizer("sgd,cautious_weight_decay:true"), "cannot be compared with the update"),
        (optimizer("majority_signsgd,decoupled_weight_decay:false"), "no gradient to add the decay to"),
        (optimizer("majority_signsgd") + lora(), "Use signsgd"),
        (optimizer("majority_signsgd") + HALF_WIRE, "sends signs"),
        (HALF_WIRE + lora(), "always travel in float32"),
        (optimizer("muon,muon_tp_mode:blockwise"), "orthogonalised whole"),
        (optimizer("muon,muon_momentun:0.9"), "Did you mean policy.megatron_cfg.optimizer.muon_momentum"),
        (optimizer("adam,main_params_dtype:bfloat16"), "master weights are float32"),
        (optimizer("lion"), "Refused: other optimizers"),
    ],
)
def test_what_cannot_work_is_refused_with_its_reason(overrides, expected):
    with pytest.raises(RecipeError, match=expected) as caught:
        tiny(*overrides)
    assert len(caught.value.problems) == 1


@pytest.mark.parametrize(
    ("name", "unread"),
    [
        ("adam", ["sgd_momentum", "muon_nesterov"]),
        ("dist_muon", ["sgd_momentum"]),
        ("sgd", ["adam_eps", "muon_nesterov"]),
        ("signsgd", ["adam_eps", "sgd_momentum", "muon_nesterov", "exp_avg_dtype"]),
    ],
)
def test_another_optimizers_keys_are_listed_as_inert(name, unread):
    recipe = load_recipe(TINY, optimizer(f"{name},adam_eps:1,sgd_momentum:0,muon_nesterov:true,exp_avg_dtype:bfloat16"))
    assert [key.rpartition(".")[2] for key in recipe.inert] == unread


def test_a_matrix_is_told_by_its_entry_in_the_table():
    matrix = Weight("model.layers.0.mlp.experts.0.up_proj.weight", (8, 4), "mlp.experts.gate_up_proj.weight", expert=0)
    names = [EMBEDDING, HEAD, "lm_head.lora_B.weight", "model.layers.0.linear_attn.conv1d.weight"]
    others = [replace(matrix, name=name) for name in names] + [replace(matrix, shape=own) for own in [(8,), (1, 8)]]
    assert is_matrix(matrix) and not any(map(is_matrix, others))


@pytest.mark.parametrize(
    ("settings", "for_matrices", "for_others"),
    [
        ("adam,exp_avg_sq_dtype:bfloat16", 6, 6),
        ("muon,exp_avg_dtype:bfloat16", 2, 6),
        ("sgd", 4, 4),
        ("sgd,sgd_momentum:0", 0, 0),
        ("signsgd", 0, 0),
    ],
)
def test_memory_and_disk_follow_the_state(settings, for_matrices, for_others):
    config, bare = tiny(*optimizer(settings)), tiny("checkpointing.save_optimizer=false")
    plan = make_plan(config)
    trained = [weight for weight in plan.model.weights_with_mtp(0) if weight.is_trained(frozen_router=True)]
    expected = sum(weight.size * (for_matrices if is_matrix(weight) else for_others) for weight in trained)
    assert estimate_memory(config, plan, GPUS["H100"]).stages[0].phases["training"]["optimizer"] == expected
    assert checkpoint_bytes(config, plan) - checkpoint_bytes(bare, plan) == expected


def changes(folder, before, now):
    checkpoint, config = Checkpoint(folder), tiny(*now)
    checkpoint.write_state(Progress(1), tiny(*before).settings())
    checkpoint.model_files.mkdir(parents=True)
    model = read_model(config.policy)
    (checkpoint.model_files / "config.json").write_text(json.dumps(model.hf_config))
    return check_changes(checkpoint, config.settings(), model)


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [("adam", "muon", "state of adam, not of muon"), ("sgd,sgd_momentum:0", "sgd", "holds no momentum")],
)
def test_a_resume_refuses_state_that_means_something_else(tmp_path, before, now, expected):
    with pytest.raises(RecipeError, match=expected):
        changes(tmp_path, optimizer(before), optimizer(now))


@pytest.mark.parametrize(
    ("before", "now", "is_saved", "expected"),
    [
        ("adam", "muon", False, "optimizer: adam -> muon"),
        ("signsgd", "majority_signsgd", True, "optimizer: signsgd -> majority_signsgd"),
        ("adam", "adam,exp_avg_dtype:bfloat16", True, "exp_avg_dtype: float32 -> bfloat16"),
    ],
)
def test_a_resume_lists_the_other_changes(tmp_path, before, now, is_saved, expected):
    settings = ([*optimizer(own), f"checkpointing.save_optimizer={is_saved}"] for own in (before, now))
    assert changes(tmp_path, *settings) == [f"policy.megatron_cfg.optimizer.{expected}"]


def test_keys_that_are_newer_than_a_checkpoint_are_no_change_to_its_optimizer():
    config = load_config(FORMAT_1.folder / "config.yaml")
    found = check_changes(FORMAT_1, config.settings(), read_model(config.policy))
    assert not [change for change in found if "optimizer" in change or "reduce" in change]
