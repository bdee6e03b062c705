"""Full training: Megatron's gradient buffers and its Adam."""

from collections.abc import Sequence

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.distributed.parking import Parking
from nemo_rl.policy.compat.adam import ownerships
from nemo_rl.policy.compat.gradient_norm import batch_gradient_clipping, skip_updates_that_are_not_finite
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.optimizer import Optimizer
from nemo_rl.policy.shards import Shard


class FullOptimizer(Optimizer):
    def __init__(self, model: Transformer, shards: Sequence[Shard], config: MegatronConfig) -> None:
        batch_gradient_clipping()
        adam = config.optimizer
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
        )
        skip_updates_that_are_not_finite(self._megatron)
        owned = list(ownerships(self._megatron, list(model.parameters())))
        super().__init__(self._megatron, owned, config, adam.use_distributed_optimizer)
        buffers = self.module.buffers + self.module.expert_parallel_buffers
        self._gradients = Parking((buffer.grad_data for buffer in buffers), zeros=True)
        self._gradients.park()  # they have memory only from a backward pass to its update

    def prepare_backward(self) -> None:
        self._gradients.fetch()

    def reduce_gradients(self) -> None:
        finalize_model_grads([self.module])

    def restart(self, updates: int) -> None:
        super().restart(updates)
        self._megatron.reload_model_params()

    def _apply(self) -> float:
        _, grad_norm, _ = self._megatron.step()
        self._megatron.zero_grad()
        self.module.zero_grad_buffer()
        self._gradients.park()
        return float(grad_norm)
