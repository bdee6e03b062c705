"""A tiny critic for a miniature. A key that has the policy's value changes with the policy's, so this sets the rest."""

from pathlib import Path

from nemo_rl.checking.rehearsal.changes import LENGTH, Miniature
from nemo_rl.checking.rehearsal.model import write_config
from nemo_rl.config.critic import in_critics_words
from nemo_rl.config.schema.megatron import SPARSE_KERNEL
from nemo_rl.models.lora import kind_of
from nemo_rl.models.targets import PEFT
from nemo_rl.planning.critic import CriticPlan

_AS_THE_POLICYS = (
    "policy.model_name",
    "policy.hf_config_overrides",
    "policy.random_init",
    "policy.precision",
    "policy.train_global_batch_size",
    "policy.megatron_cfg.moe_enable_deepep",
    LENGTH,
    SPARSE_KERNEL,
)


def shrink_critic(miniature: Miniature, critic: CriticPlan, folder: Path, vocabulary: int) -> None:
    """Comes after the policy has been shrunk."""
    changes = miniature.changes
    changes |= {in_critics_words(key): changes[key] for key in _AS_THE_POLICYS if key in changes}
    if not critic.shares_base:
        description = write_config(miniature, critic.model, vocabulary, [], folder)
        miniature.replace(f"The critic: {description}.", {"value.model_name": str(folder)})
        changes["value.random_init"] = True
    if lora := critic.model.lora:
        lists = {"target_modules": sorted(set(map(kind_of, lora.targets))), "exclude_modules": [], "merged_modules": []}
        changes |= {in_critics_words(f"{PEFT}.{key}"): value for key, value in (lists | {"restore_from": None}).items()}
    miniature.replace("The critic's warm-up: none.", {"ppo.policy_training_start_step": 0})
