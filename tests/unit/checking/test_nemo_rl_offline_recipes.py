"""SFT, DPO and reward-model recipes that were written for NVIDIA's NeMo-RL."""

import shutil

import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.verdict import judge
from nemo_rl.config.paths import CONFIGS
from nemo_rl.config.schema.algorithms import OFFLINE
from nemo_rl.planning.hardware import GPUS
from tests.support.model_configs import config_file
from tests.unit.checking.test_nemo_rl_recipes import results

MEGATRON = "policy.megatron_cfg"
# docs/migrating.md lists how our parents differ.
DOCUMENTED = ("chat_template", "add_bos", "processor", "split", "sequence_packing.enabled", "async_save")
DOCUMENTED += ("freeze_moe_router", "moe_router_load_balancing_type", "moe_router_bias_update_rate", "env_vars")


@pytest.fixture
def home(shared_data, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return shared_data / "nemo_rl_recipes" / "examples" / "configs"


def verdict_with_its_model(path, overrides, shared_data, folder):
    name = Subject(str(path), overrides).diagnose().recipe.config.policy.model_name
    model = f"policy.model_name={config_file(name, shared_data, folder)}"
    return judge(Subject(str(path), [*overrides, model]), GPUS["H100"])


def deciding(found):
    """A data set's keys count wherever they are written."""
    data = found.recipe.config.data
    values = results(found) | {
        f"{key}.{name}": own for key, source in data.sources_in_use(trains=True) for name, own in source
    }
    return {key: own for key, own in values.items() if not (key.endswith(DOCUMENTED) or key.startswith("data.default"))}


@pytest.mark.slow
def test_each_passes_in_its_checkout_and_means_the_same_under_our_parents(home, shared_data, tmp_path):
    listed = [home.parents[1] / line for line in (home.parents[1] / "post_training_megatron.txt").read_text().split()]
    paths = [path for path in listed if path.name.startswith(OFFLINE)]
    shutil.copytree(home, copy := tmp_path / "configs")
    for parent in CONFIGS.glob("*.yaml"):
        shutil.copy(parent, copy)
    assert len(paths) == 9
    for path in paths:
        verdict = verdict_with_its_model(path, [], shared_data, tmp_path)
        assert verdict.ok and not verdict.skipped, (path, verdict.diagnosis.errors)
        in_place, dropped_in = (Subject(str(own)).diagnose() for own in (path, copy / path.relative_to(home)))
        assert not dropped_in.errors and deciding(in_place) == deciding(dropped_in), path


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gpus"), [("sft", 1), ("dpo", 2), ("rm", 4)])
def test_a_parent_passes_with_megatron_on_and_the_gpus_that_its_layout_needs(name, gpus, home, shared_data, tmp_path):
    switches = [f"{MEGATRON}.enabled=true", "policy.dtensor_cfg.enabled=false"]
    as_it_is, widened = (
        verdict_with_its_model(home / f"{name}.yaml", switches + more, shared_data, tmp_path)
        for more in ([], [f"cluster.gpus_per_node={gpus}"])
    )
    assert [error.key for error in as_it_is.diagnosis.errors] == [f"{MEGATRON}.tensor_model_parallel_size"] * (gpus > 1)
    assert widened.ok


@pytest.mark.parametrize(
    "setting",
    [
        "moe_router_load_balancing_type=aux_loss",
        "moe_router_bias_update_rate=1e-3",
        "moe_router_dtype=null",
        "freeze_moe_router=false",
    ],
)
def test_a_routers_setting_is_refused_only_where_there_is_a_router(setting):
    overrides = [f"{MEGATRON}.{setting}", f"{MEGATRON}.peft.enabled=true"]
    assert not Subject("sft-smollm2-135m-1n0g-megatron", overrides).diagnose().errors
    (error,) = judge(Subject("sft-glm5.2-tiny-1n0g-megatron", overrides), GPUS["H100"]).diagnosis.errors
    assert error.key == overrides[0].partition("=")[0] and error.verified
