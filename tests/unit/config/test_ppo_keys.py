"""PPO's sections: what the critic inherits, what is refused, and what `check` counts."""

import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.resources import Resources
from nemo_rl.config import load_config
from nemo_rl.planning.hardware import GPUS
from tests.support.recipes import TINY

PPO = "ppo-glm5.2-tiny-1n0g-megatron"
LORA = f"{PPO}-lora"


def test_the_critic_has_the_policys_settings_unless_it_is_given_its_own():
    config = load_config(LORA, ["policy.max_grad_norm=3", "value.megatron_cfg.optimizer.weight_decay=0.5"])
    critic = config.critic.megatron_cfg
    assert config.value.share_base and config.critic.random_init and not config.critic.router_replay.enabled
    assert (critic.optimizer.lr, critic.optimizer.clip_grad) == (config.policy.megatron_cfg.optimizer.lr, 3)
    assert (critic.scheduler.end_weight_decay, config.policy.megatron_cfg.scheduler.end_weight_decay) == (0.5, 0)
    assert not load_config(PPO, ["value.model_name=another/model"]).critic.random_init
    assert not {"ppo", "value", "value_loss_fn"} & load_config(TINY).settings().keys()


@pytest.mark.parametrize(
    ("recipe", "override", "key", "words"),
    [
        (TINY, "value.train_micro_batch_size=2", None, "no effect in grpo"),
        (TINY, "value_loss_fn.scale=2", None, "no effect in grpo"),
        (PPO, "ppo.normalize_rewards=true", None, "baseline is its critic"),
        (PPO, "ppo.async_grpo={enabled:true}", "ppo.async_grpo", "async_ppo"),
        (PPO, "ppo.adv_estimator.gae_lamda=1", None, "ppo.adv_estimator.gae_lambda"),
        (PPO, "ppo.async_ppo.enabled=true", "policy.generation.colocated.enabled", "Asynchronous"),
        (PPO, "ppo.use_dynamic_sampling=true", None, "one response"),
        (PPO, "value.share_base=true", None, "both need adapters"),
        (PPO, "value.train_global_batch_size=7", None, "do not divide"),
        (PPO, "value.megatron_cfg.tensor_model_parallel_size=2", None, "does not divide"),
        (PPO, "value.hf_config_overrides={vocab_size:6}", "value.model_name", "token ids"),
        (PPO, "ppo.async_ppo.max_trajectory_age_steps=2", None, "ppo.async_ppo.enabled is false"),
        (PPO, "value.megatron_cfg.peft.dim=2", None, "value.megatron_cfg.peft.enabled is false"),
        (PPO, "value.optimizer.kwargs.lr=1", None, "value.megatron_cfg.optimizer.lr"),
        (LORA, "value.precision=bfloat16", None, "runs on the policy's base"),
    ],
)
def test_a_mistake_gets_one_message(recipe, override, key, words):
    (error,) = Subject(recipe, [override]).diagnose().errors
    assert error.key == (key or override.partition("=")[0])
    assert words in error.cause + error.remedy


def test_a_critic_in_fp8_is_held_to_the_policys_rules():
    ends = "first_last_layers_bf16:true,num_layers_at_start_in_bf16:4"
    (error,) = Subject(PPO, [f"value.megatron_cfg={{fp8_cfg:{{enabled:true}},{ends}}}"]).diagnose().errors
    assert error.key == "value.megatron_cfg.fp8_cfg.enabled" and "Every matrix" in error.cause


def test_a_shared_base_costs_an_adapter_and_a_second_model_its_whole_size():
    def needs(recipe, *overrides):
        found = Subject(recipe, overrides).diagnose()
        resources = Resources.of(found.recipe.config, found.plan, GPUS["H200"])
        return resources.memory.stages[0].phases["training"], resources.disk.checkpoint

    alone, saved_alone = needs("grpo-glm5.2-8n8g-megatron-lora")
    shared, saved = needs("ppo-glm5.2-8n8g-megatron-lora")
    apart, _ = needs("ppo-glm5.2-8n8g-megatron-lora", "value.share_base=false")
    assert shared["weights"] - alone["weights"] == pytest.approx(alone["gradients"], rel=1e-3)
    assert shared["optimizer"] == pytest.approx(2 * alone["optimizer"], rel=1e-3)
    assert apart["weights"] == pytest.approx(2 * alone["weights"], rel=0.01)
    assert saved == pytest.approx(2 * saved_alone, rel=1e-3)


@pytest.mark.slow
def test_nemo_rls_recipes_pass(shared_data, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    root = shared_data / "nemo_rl_recipes"
    paths = [root / line for line in (root / "post_training_megatron.txt").read_text().split() if "/ppo" in line]
    models = ["policy.model_name=Qwen/Qwen2.5-1.5B", "value.model_name=Qwen/Qwen2.5-1.5B"]  # the Instruct model's sizes
    for path in paths:
        found = Subject(str(path), models).diagnose()
        assert found.errors == [] and found.plan.critic and not found.plan.critic.shares_base, path
    assert len(paths) == 4
