"""The algorithms' sections, and what differs between them outside those sections."""

from collections.abc import Mapping
from typing import Any

from nemo_rl.config.schema.engines import EMBEDDED

OFFLINE = ("sft", "dpo", "rm")
ALGORITHMS = ("grpo", "ppo", *OFFLINE)
CRITIC_KEYS = ("value", "value_loss_fn")  # only PPO reads these
# An offline run reads none of these.
ROLLOUT_KEYS = (
    "loss_fn",
    "env",
    "on_policy_distillation",
    "async_rl",
    "policy.generation",
    "policy.generation_batch_size",
    "policy.router_replay",
    "policy.indexer_replay",
    "policy.sampling_replay",
    "cluster.max_engine_restarts",
)


def algorithm_of(settings: Mapping[str, Any]) -> str:
    return next((name for name in ALGORITHMS if settings.get(name)), "grpo")


def defaults_of(algorithm: str) -> dict[str, Any]:
    """The defaults that are not those of the schema, which are GRPO's."""
    saving: dict[str, Any] = {"checkpoint_dir": f"results/{algorithm}"}
    if algorithm == "ppo":
        samples = "${mul:${ppo.num_prompts_per_step},${ppo.num_generations_per_prompt}}"
        return {"checkpointing": saving, "policy": {"train_global_batch_size": samples}}
    if algorithm not in OFFLINE:
        return {"checkpointing": saving}
    # With the embedded engine, the trainer's layers do not round as vLLM's do.
    policy: dict[str, Any] = {"train_global_batch_size": 32, "generation": {"backend": EMBEDDED.backend}}
    if algorithm == "sft":
        saving |= {"metric_name": "val:val_loss", "higher_is_better": False}
    if algorithm == "rm":
        policy["reward_model_cfg"] = {"enabled": True}
    return {"checkpointing": saving, "policy": policy}
