"""Full training: Megatron's gradient buffers, master weights and clipping."""

import math
from collections.abc import Sequence

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamPredicate
from torch import nn

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.distributed.offloading import Offloader
from nemo_rl.kernels import backend
from nemo_rl.policy.compat.optimizer import batch_gradient_clipping, parameter_slices, replace_update
from nemo_rl.policy.compat.reduction import fuse_sum_over_micro_batches, gradient_buckets, replace_sum_over_replicas
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.optim.optimizer import Optimizer
from nemo_rl.policy.optim.reductions import norm_of_voters, sum_in_bfloat16, vote
from nemo_rl.policy.shards import Shard, shards_of


class FullOptimizer(Optimizer):
    def __init__(self, model: Transformer, shards: Sequence[Shard], config: MegatronConfig) -> None:
        whole = [s.weight.name for s in shards if s.weight.expert is not None and s.weight.split is None]
        assert not whole, f"Megatron would sum {whole} over tensor ranks, which hold other experts"
        batch_gradient_clipping()
        adam = config.optimizer  # Megatron is always asked for Adam, which our update then replaces
        self._shards, self._mesh, self._votes = shards, model.builder.mesh, adam.votes
        self.module = DistributedDataParallel(
            model.config,
            DistributedDataParallelConfig(
                use_distributed_optimizer=adam.use_distributed_optimizer,
                grad_reduce_in_fp32=config.distributed_data_parallel_config.grad_reduce_in_fp32,
            ),
            model,
        )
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
            {ParamKey(predicate=ParamPredicate("norms_and_biases", _holds_vectors)): {"wd_mult": 0.0}},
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

    def prepare_backward(self) -> None:
        if self._gradients.is_offloaded:
            self._gradients.reload()
            self.module.zero_grad_buffer()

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
        self._megatron.zero_grad()
        self._gradients.offload()
        return float(grad_norm)


def _holds_vectors(parameter: nn.Parameter) -> bool:
    """Asks the weight table, because experts' biases are stacked into a parameter of two dimensions."""
    return all(len(shard.weight.shape) == 1 for shard in shards_of(parameter))
