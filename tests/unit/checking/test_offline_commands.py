"""The commands around training take SFT, DPO and reward-model recipes."""

import json

import pytest

from nemo_rl.config import load_config
from tests.support import one_process
from tests.support.recipes import NEMO_RL, run

pytestmark = pytest.mark.slow
LR = "policy.megatron_cfg.optimizer.lr"


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize("name", ["sft", *(pytest.param(name, marks=pytest.mark.nightly) for name in ("dpo", "rm"))])
def test_a_child_of_a_parent_gets_layouts_that_load_and_a_resolved_recipe_that_means_the_same(name, tmp_path):
    (child := tmp_path / "child.yaml").write_text(f"defaults: {name}.yaml\ncluster: {{gpus_per_node: 4}}\n")
    report = json.loads(run([*NEMO_RL, "check", "--config", child, "--suggest", "--json"]).stdout)
    assert report["ok"] and report["suggestions"]
    for suggestion in report["suggestions"]:
        assert load_config(child, suggestion["overrides"]).algorithm == name
    (resolved := tmp_path / "resolved.yaml").write_text(
        run([*NEMO_RL, "check", "--config", child, "--resolved"]).stdout
    )
    assert load_config(resolved).settings() == load_config(child).settings()


def test_a_sweep_marks_the_lowest_validation_loss_as_the_best(tmp_path):
    keys = ["sft={max_num_steps:2,val_batches:1}", f"checkpointing.checkpoint_dir={tmp_path}/saved", f"{LR}=1e-6,1e-3"]
    output = one_process.run(
        *one_process.training(tmp_path, "-m", *keys, recipe="sft-glm5.2-tiny-1n0g-megatron")
    ).stdout
    best = next(line for line in output.splitlines() if line.startswith("* "))
    assert "best val:val_loss" in output and best.split()[1:3] == ["0.001", "finished"]
