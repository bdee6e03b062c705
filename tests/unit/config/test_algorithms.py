"""A recipe's section chooses its algorithm, and no key of another algorithm passes silently."""

import pytest
import yaml

from nemo_rl.config import load_config
from nemo_rl.config.recipe import load_recipe
from nemo_rl.errors import UserError
from tests.support.recipes import TINY

SFT, DPO, RM = (f"{name}-glm5.2-tiny-1n0g-megatron" for name in ("sft", "dpo", "rm"))
DATA = "data: {train: {dataset_name: CommonestLetter}}\n"


@pytest.fixture
def recipe(tmp_path):
    def write(text):
        (tmp_path / "my.yaml").write_text(text)
        return tmp_path / "my.yaml"

    return write


@pytest.mark.parametrize(
    ("text", "algorithm"), [("", "grpo"), ("sft:\n", "sft"), ("dpo: {}\n", "dpo"), ("rm: {seed: 1}\n", "rm")]
)
def test_each_algorithm_has_its_own_folder_and_ranking(recipe, text, algorithm):
    config = load_config(recipe(text + DATA))
    assert (config.algorithm, config.checkpointing.checkpoint_dir) == (algorithm, f"results/{algorithm}")
    assert config.checkpointing.higher_is_better == (algorithm != "sft")
    assert config.policy.reward_model_cfg.enabled == (algorithm == "rm")


@pytest.mark.parametrize("name", [TINY, SFT, DPO, RM])
def test_the_logged_settings_load_to_the_same_config(recipe, name):
    config = load_config(name)
    assert load_config(recipe(yaml.safe_dump(config.settings()))) == config


def test_an_offline_recipe_may_inherit_a_grpo_recipes_model(recipe):
    with pytest.raises(UserError, match="write `grpo: null`"):
        load_config(recipe(f"defaults: {TINY}\nsft: {{seed: 1}}\n"))
    loaded = load_recipe(recipe(f"defaults: {TINY}\ngrpo: null\nsft: {{seed: 1}}\n"))
    assert loaded.config.loop.seed == 1 and loaded.config.policy.max_total_sequence_length == 48
    assert {"loss_fn", "env", "policy.generation"} <= loaded.inert.keys()


@pytest.mark.parametrize(
    ("name", "override", "expected"),
    [
        (SFT, "grpo.max_num_steps=3", "Did you mean sft.max_num_steps?"),
        (TINY, "dpo.seed=3", "Did you mean grpo.seed?"),
        (DPO, "loss_fn.reference_policy_kl_penalty=0.1", "Set dpo.reference_policy_kl_penalty."),
        (DPO, "loss_fn.reference_policy_kl_penalty=0", "no effect in dpo"),
        (SFT, "policy.generation.temperature=0.5", "no effect in sft"),
        (SFT, "checkpointing.metric_name=val:accuracy", "logs no validation/accuracy"),
        (DPO, "checkpointing.metric_name=val:loss", "Set checkpointing.higher_is_better too."),
        (DPO, "dpo={preference_loss_weight:0,sft_loss_weight:0}", "nothing would be learned"),
        (RM, "policy.megatron_cfg.mtp_num_layers=1", "no loss for an MTP layer"),
        (TINY, "policy.reward_model_cfg.enabled=true", "Every rm recipe trains a score head"),
        (SFT, "data.train.dataset_name=HelpSteer3", "for preference pairs"),
    ],
)
def test_a_key_that_does_not_suit_the_algorithm_is_refused(name, override, expected):
    with pytest.raises(UserError) as error:
        load_config(name, [override])
    assert expected in str(error.value)
