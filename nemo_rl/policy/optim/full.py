"""Full training: Megatron's gradient buffers, master weights and clipping."""

import math
from collections.abc import Sequence

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer_config import ParamPredicate
from torch import Tensor

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.distributed.offloading import Offloader
from nemo_rl.kernels import backend
from nemo_rl.policy.compat.optimizer import batch_gradient_clipping, parameter_slices, replace_update
from nemo_rl.policy.compat.reduction import (
    Overlap,
    fuse_sum_over_micro_batches,
    gradient_buckets,
    replace_sum_over_replicas,
)
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.optim.optimizer import Optimizer, holds_vectors
from nemo_rl.policy.optim.reductions import norm_of_voters, sum_in_bfloat16, vote
from nemo_rl.policy.shards import Shard


class FullOptimizer(Optimizer):
    def __init__(self, model: Transformer, shards: Sequence[Shard], config: MegatronConfig) -> None:
        whole = [s.weight.name for s in shards if s.weight.expert is not None and s.weight.split is None]
        assert not whole, f"Megatron would sum {whole} over tensor ranks, which hold other experts"
        batch_gradient_clipping()
        adam = config.optimizer  # Megatron is always asked for Adam, which our update then replaces
        self._shards, self._mesh, self._votes = shards, model.builder.mesh, adam.votes
        self.module = _data_parallel(model, config)
        self._overlap = Overlap(self.module, {shard.parameter: model.first_use(shard.weight) for shard in shards})
        model.before_layer = self._overlap.before_layer
        self._megatron = get_megatron_optimizer(
            OptimizerConfig(
                lr=adam.lr,
                min_lr=min(adam.min_lr, adam.lr),
                weight_decay=adam.weight_decay,
                adam_beta1=adam.adam_beta1,
                adam_beta2=adam.adam_beta2,
                adam_eps=adam.adam_eps,
                clip_grad=adam.clip_grad or float("inf"),  # 0 would also skip the norm
                bf16=model.config.bf16,
                params_dtype=model.config.params_dtype,
                use_distributed_optimizer=adam.use_distributed_optimizer,
            ),
            [self.module],
            {ParamKey(predicate=ParamPredicate("norms_and_biases", holds_vectors)): {"wd_mult": 0.0}},
        )
        slices = list(parameter_slices(self._megatron, list(model.parameters())))
        super().__init__(self._megatron.param_groups, slices, config, adam.use_distributed_optimizer)
        replace_update(self._megatron, self._update_weights)
        self._buckets = gradient_buckets(self.module)
        if backend.is_fused("gradient_sums", model.builder.device):
            fuse_sum_over_micro_batches(self.module)
        if self._votes:
            replace_sum_over_replicas(self.module, lambda: None)  # a replica votes once its other sums are made
        elif config.distributed_data_parallel_config.reduce_scatter_with_fp32_accumulation:
            replace_sum_over_replicas(
                self.module, lambda: sum_in_bfloat16(self._buckets, self.is_sharded, self.updates)
            )
        self._gradients = Offloader((gradients for gradients, _ in self._buckets), discards=True)
        self._gradients.offload()  # the gradients have memory only from a backward pass to its update

    @property
    def weights(self) -> list[Tensor]:
        return [parameter.data for parameter in self.module.params_with_grad]

    def prepare_backward(self, is_last: bool) -> None:
        if self._gradients.is_offloaded:
            self._gradients.reload()
            self.module.zero_grad_buffer()
        if is_last:
            self._overlap.expect_last_backward()

    def finish_pass(self) -> None:
        self._overlap.start_reduction()

    def wait_for_weights(self) -> None:
        if self._overlap.wait_for_weights() and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # a reader may use another stream

    def reduce_gradients(self) -> None:
        finalize_model_grads([self.module])
        if self._votes:
            self._voters_norm = norm_of_voters(self._shards, self._mesh)
            vote(self._buckets, self.is_sharded)

    def restart(self, updates: int) -> None:
        super().restart(updates)
        self._megatron.reload_model_params()

    def _apply(self) -> float:
        if not self._votes:
            _, grad_norm, _ = self._megatron.step()
        elif math.isfinite(grad_norm := self._voters_norm):
            self._megatron.step()
        if math.isfinite(grad_norm):
            self._overlap.start_gather()
        self._megatron.zero_grad()
        self._gradients.offload()
        return float(grad_norm)


def _data_parallel(model: Transformer, config: MegatronConfig) -> DistributedDataParallel:
    own, is_sharded = config.distributed_data_parallel_config, config.optimizer.use_distributed_optimizer
    bucket_size = own.bucket_elements(parallel_state.get_data_parallel_world_size())
    recodes = config.optimizer.votes or own.reduce_scatter_with_fp32_accumulation
    settings = DistributedDataParallelConfig(
        use_distributed_optimizer=is_sharded,
        grad_reduce_in_fp32=own.grad_reduce_in_fp32,
        overlap_grad_reduce=own.overlap_grad_reduce and not recodes,
        overlap_param_gather=own.overlap_param_gather and is_sharded,
        bucket_size=bucket_size,
    )
    layout = None
    if is_sharded:  # the same buckets on every stage, with or without overlap
        layout = DistributedOptimizer.compute_full_param_layout(
            [parameter for parameter in model.parameters() if parameter.requires_grad],
            bucket_size,
            parallel_state.get_data_parallel_world_size(with_context_parallel=True),
            settings,
            parallel_state.get_expert_data_parallel_world_size(),
        )
    return DistributedDataParallel(model.config, settings, model, full_param_layout=layout)
