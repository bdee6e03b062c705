"""Megatron's Adam, and the schedule of its learning rate and weight decay."""

from typing import Any

from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.policy.compat.gradient_norm import batch_gradient_clipping
from nemo_rl.policy.spec import Update


class Optimizer:
    def __init__(self, model: Any, config: MegatronConfig) -> None:
        batch_gradient_clipping()
        adam, schedule = config.optimizer, config.scheduler
        self.megatron = get_megatron_optimizer(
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
            [model],
        )
        for group in self.megatron.param_groups:
            group["fused"] = True  # one pass, and no temporaries of the model's size
        self._schedule = OptimizerParamScheduler(
            self.megatron,
            init_lr=min(schedule.lr_warmup_init, adam.lr),
            max_lr=adam.lr,
            min_lr=min(adam.min_lr, adam.lr),
            lr_warmup_steps=schedule.lr_warmup_iters,
            lr_decay_steps=max(schedule.lr_decay_iters, schedule.lr_warmup_iters + 1),
            lr_decay_style=schedule.lr_decay_style,
            start_wd=schedule.start_weight_decay,
            end_wd=schedule.end_weight_decay,
            wd_incr_steps=schedule.lr_decay_iters,
            wd_incr_style=schedule.weight_decay_incr_style,
        )

    def step(self, training_step: int) -> Update:
        """The schedule is a function of the step, counted from 1, however many updates that step has."""
        self._schedule.step(training_step - 1 - self._schedule.num_steps)
        _, grad_norm, _ = self.megatron.step()
        self.megatron.zero_grad()
        return Update(float(grad_norm), self._schedule.get_lr({}), self._schedule.get_wd())
