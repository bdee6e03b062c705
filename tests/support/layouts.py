"""Running a layout that `check` may have refused."""

import math

from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig

from nemo_rl.models.model import read_model
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.policy import PolicyLayout
from tests.support.training import Rank


def unchecked_plan(config):
    """No rule of ours has a say, and Megatron divides the layers."""
    own, model = config.policy.megatron_cfg, read_model(config.policy)
    theirs = TransformerConfig(
        num_layers=model.architecture.num_layers,
        hidden_size=8,
        num_attention_heads=1,
        pipeline_dtype="float32",
        pipeline_model_parallel_size=own.pipeline_model_parallel_size,
        num_layers_in_first_pipeline_stage=own.num_layers_in_first_pipeline_stage,
        num_layers_in_last_pipeline_stage=own.num_layers_in_last_pipeline_stage,
    )
    sizes = [get_num_layers_to_build(theirs, pp_rank=rank) for rank in range(own.pipeline_model_parallel_size)]
    stages = tuple(range(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes)))
    axes = own.tensor_model_parallel_size, own.context_parallel_size, own.expert_model_parallel_size
    layout = PolicyLayout(config.cluster.cpu_ranks, *axes, own.expert_tensor_parallel_size, stages)
    return Plan(model, False, True, layout, None)


def one_step(device, overrides):
    rank = Rank(device, overrides, unchecked_plan)
    norm = rank.update(1, groups=2, group_size=2)["update"].grad_norm
    assert math.isfinite(norm) and norm > 0
    return rank.held()
