"""The config of a model that only scores, such as a teacher or a reward model."""

from typing import Any

from nemo_rl.config.schema.megatron import DataParallelConfig
from nemo_rl.config.schema.policy import PolicyConfig


def frozen_config(
    policy: PolicyConfig, changes: dict[str, Any], megatron: dict[str, Any], batch_size: int | None
) -> PolicyConfig:
    """It batches as the policy does unless it has a `batch_size`, and has none of what only training needs."""
    plain = {
        "peft": policy.megatron_cfg.peft.model_copy(update={"enabled": False, "restore_from": None}),
        "distributed_data_parallel_config": DataParallelConfig(),
        "mtp_num_layers": 0,
        "mtp_loss_scaling_factor": 0.0,
        "sparse_attention_kernel": "triton",
        "moe_token_dispatcher_type": "alltoall",
        "moe_enable_deepep": False,  # a process has one DeepEP buffer, which is the policy's
    }
    shared = {"megatron_bridge": False, "megatron_cfg": policy.megatron_cfg.model_copy(update=plain | megatron)}
    if batch_size:
        tokens = {"logprob_mb_tokens": batch_size * policy.max_total_sequence_length}
        shared |= {
            "logprob_batch_size": batch_size,
            "sequence_packing": policy.sequence_packing.model_copy(update=tokens),
            "dynamic_batching": policy.dynamic_batching.model_copy(update=tokens),
        }
    return policy.model_copy(update=shared | changes)
