"""Rules that involve several keys of `policy.megatron_cfg`."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.megatron import MegatronConfig

_MEGATRON = "policy.megatron_cfg"
_OPTIMIZER, _SCHEDULER, _PEFT = f"{_MEGATRON}.optimizer", f"{_MEGATRON}.scheduler", f"{_MEGATRON}.peft.enabled"


def megatron_conflicts(megatron: MegatronConfig) -> Iterator[Problem]:
    yield from _schedule(megatron)
    yield from _switches(megatron)
    yield from _optimizer(megatron)
    yield from _adapter(megatron)


def router_problems(megatron: MegatronConfig) -> Iterator[Problem]:
    """These apply only to a model with experts. NeMo-RL's parent recipes give dense models such settings too."""
    for name, allowed, reason in (
        ("moe_router_load_balancing_type", ("none", None), "there is no load-balancing loss"),
        ("moe_router_bias_update_rate", (0, None), "the router's bias is frozen"),
        ("moe_router_dtype", ("fp32", "fp64"), "routing in a lower precision is not implemented"),
    ):
        if getattr(megatron, name) not in allowed:
            key, cause = f"{_MEGATRON}.{name}", f"Refused: the model has experts, and {reason}."
            yield Problem(key, cause, f"Set it to {allowed[0]}.", fixes=({key: allowed[0]},))
    if megatron.peft.enabled and not megatron.freeze_moe_router:
        key = f"{_MEGATRON}.freeze_moe_router"
        yield Problem(key, "Under LoRA the router is frozen too.", "Set it to true.", (_PEFT,), ({key: True},))


def _schedule(megatron: MegatronConfig) -> Iterator[Problem]:
    optimizer, scheduler = megatron.optimizer, megatron.scheduler
    lr, warmup = f"{_OPTIMIZER}.lr", f"{_SCHEDULER}.lr_warmup_iters"
    decays = scheduler.lr_decay_style != "constant"
    tenth = float(f"{optimizer.lr / 10:.3g}")
    if decays and optimizer.min_lr > optimizer.lr:
        key, cause = f"{_OPTIMIZER}.min_lr", f"The rate would rise from {optimizer.lr} to {optimizer.min_lr}."
        yield Problem(key, cause, f"Lower {key}.", (lr,), ({key: tenth},))
    if scheduler.lr_warmup_iters and (start_lr := scheduler.lr_warmup_init) > optimizer.lr:
        key, cause = f"{_SCHEDULER}.lr_warmup_init", f"Warm-up would fall from {start_lr} to {optimizer.lr}."
        yield Problem(key, cause, f"Lower {key}.", (lr, warmup), ({key: tenth},))
    if decays and scheduler.lr_warmup_iters >= scheduler.lr_decay_iters:
        key, cause = f"{_SCHEDULER}.lr_decay_iters", "The decay would end before the warm-up does."
        yield Problem(key, cause, f"Raise {key} above {warmup}.", (warmup,))
    start, end = f"{_SCHEDULER}.start_weight_decay", f"{_SCHEDULER}.end_weight_decay"
    if scheduler.start_weight_decay > scheduler.end_weight_decay:
        yield Problem(start, "Weight decay can only grow.", f"Raise {end}.", (end,))
    elif scheduler.weight_decay_incr_style == "constant" and scheduler.start_weight_decay != scheduler.end_weight_decay:
        style, cause = f"{_SCHEDULER}.weight_decay_incr_style", "A constant weight decay has one value."
        yield Problem(start, cause, f"Set {style} to linear or cosine.", (end, style))


def _switches(megatron: MegatronConfig) -> Iterator[Problem]:
    """Settings that would do nothing without another setting."""
    optimizer = megatron.optimizer
    if optimizer.optimizer_cpu_offload != (optimizer.optimizer_offload_fraction > 0):
        switch, fraction = f"{_OPTIMIZER}.optimizer_cpu_offload", f"{_OPTIMIZER}.optimizer_offload_fraction"
        remedy = f"Set {switch} to true and {fraction} to 1, say, or remove both."
        fix = {fraction: 1} if optimizer.optimizer_cpu_offload else {switch: True}
        yield Problem(switch, "Offloading takes both the switch and a share above 0.", remedy, (fraction,), (fix,))
    if megatron.recompute_modules and megatron.recomputes("layer"):
        key, other = f"{_MEGATRON}.recompute_modules", f"{_MEGATRON}.recompute_granularity"
        remedy = f"Remove it, or set {other} to selective."
        yield Problem(key, "Whole layers are recomputed.", remedy, (other,), ({other: "selective"},))


def _optimizer(megatron: MegatronConfig) -> Iterator[Problem]:
    optimizer = megatron.optimizer
    name, decoupled = f"{_OPTIMIZER}.optimizer", f"{_OPTIMIZER}.decoupled_weight_decay"
    if optimizer.cautious_weight_decay and not optimizer.decouples_decay:
        key = f"{_OPTIMIZER}.cautious_weight_decay"
        cause = "Decay that is added to the gradient, as SGD's is by default, cannot be compared with the update."
        yield Problem(key, cause, f"Set {decoupled} to true.", (decoupled, name), ({decoupled: True},))
    elif optimizer.votes and not optimizer.decouples_decay:
        cause = "A vote leaves no gradient to add the decay to."
        yield Problem(decoupled, cause, "Set it to true.", (name,), ({decoupled: True},))
    if optimizer.votes and megatron.peft.enabled:
        cause = "Refused: an adapter's gradients are always summed, and are too small for a vote to save traffic."
        yield Problem(name, cause, "Use signsgd.", (_PEFT,), ({name: "signsgd"},))
    if megatron.distributed_data_parallel_config.reduce_scatter_with_fp32_accumulation:
        key = f"{_MEGATRON}.distributed_data_parallel_config.reduce_scatter_with_fp32_accumulation"
        if megatron.peft.enabled:
            cause = "Refused: an adapter's gradients are small, and always travel in float32."
            yield Problem(key, cause, "Set it to false.", (_PEFT,), ({key: False},))
        elif optimizer.votes:
            yield Problem(key, "A vote sends signs, not gradients.", "Set it to false.", (name,), ({key: False},))


def _adapter(megatron: MegatronConfig) -> Iterator[Problem]:
    mtp, fp8 = f"{_MEGATRON}.mtp_num_layers", f"{_MEGATRON}.fp8_cfg.enabled"
    if megatron.peft.enabled and megatron.peft.base_precision and megatron.fp8_cfg.enabled:
        cause = "Refused: FP8 training quantises the weights for each product, and would round a quantised base again."
        yield Problem(fp8, cause, "Set it to false.", (f"{_MEGATRON}.peft.base_precision",), ({fp8: False},))
    if megatron.peft.enabled and megatron.mtp_num_layers:
        cause = "Refused: adapting the MTP layer is not implemented."
        yield Problem(mtp, cause, "Set it to 0.", (_PEFT,), ({mtp: 0, f"{_MEGATRON}.mtp_loss_scaling_factor": 0},))
