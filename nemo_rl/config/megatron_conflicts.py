"""Rules that span keys of `policy.megatron_cfg`."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.megatron import MegatronConfig


def megatron_conflicts(megatron: MegatronConfig) -> Iterator[Problem]:
    yield from _schedule(megatron)
    yield from _switches(megatron)
    yield from _optimizer(megatron)
    yield from _adapter(megatron)


def _schedule(megatron: MegatronConfig) -> Iterator[Problem]:
    optimizer, scheduler = megatron.optimizer, megatron.scheduler
    lr, prefix = "policy.megatron_cfg.optimizer.lr", "policy.megatron_cfg.scheduler."
    decays, tenth = scheduler.lr_decay_style != "constant", float(f"{optimizer.lr / 10:.3g}")
    if decays and optimizer.min_lr > optimizer.lr:
        key = "policy.megatron_cfg.optimizer.min_lr"
        cause = f"The rate would rise from {optimizer.lr} to {optimizer.min_lr}."
        yield Problem(key, cause, f"Lower {key}.", (lr,), ({key: tenth},))
    if scheduler.lr_warmup_iters and scheduler.lr_warmup_init > optimizer.lr:
        key, cause = f"{prefix}lr_warmup_init", f"Warm-up would fall from {scheduler.lr_warmup_init} to {optimizer.lr}."
        yield Problem(key, cause, f"Lower {key}.", (lr, f"{prefix}lr_warmup_iters"), ({key: tenth},))
    if decays and scheduler.lr_warmup_iters >= scheduler.lr_decay_iters:
        key, other = f"{prefix}lr_decay_iters", f"{prefix}lr_warmup_iters"
        yield Problem(key, "The decay would end before the warm-up does.", f"Raise {key} above {other}.", (other,))
    start, end, style = (
        prefix + name for name in ("start_weight_decay", "end_weight_decay", "weight_decay_incr_style")
    )
    if scheduler.start_weight_decay > scheduler.end_weight_decay:
        yield Problem(start, "Weight decay can only grow.", f"Raise {end}.", (end,))
    elif scheduler.weight_decay_incr_style == "constant" and scheduler.start_weight_decay != scheduler.end_weight_decay:
        yield Problem(
            start, "A constant weight decay has one value.", f"Set {style} to linear or cosine.", (end, style)
        )


def _switches(megatron: MegatronConfig) -> Iterator[Problem]:
    """Settings that would do nothing without another."""
    prefix, optimizer = "policy.megatron_cfg.", megatron.optimizer
    if optimizer.optimizer_cpu_offload != (optimizer.optimizer_offload_fraction > 0):
        switch, share = f"{prefix}optimizer.optimizer_cpu_offload", f"{prefix}optimizer.optimizer_offload_fraction"
        remedy = f"Set {switch} to true and {share} to 1, say, or remove both."
        fix = {share: 1} if optimizer.optimizer_cpu_offload else {switch: True}
        yield Problem(switch, "Offloading takes both the switch and a share above 0.", remedy, (share,), (fix,))
    if megatron.recompute_modules and megatron.activation_checkpointing and megatron.recompute_granularity == "full":
        key, other = f"{prefix}recompute_modules", f"{prefix}recompute_granularity"
        yield Problem(
            key,
            "Whole layers are recomputed.",
            f"Remove it, or set {other} to selective.",
            (other,),
            ({other: "selective"},),
        )


def _optimizer(megatron: MegatronConfig) -> Iterator[Problem]:
    optimizer, has_adapter = megatron.optimizer, megatron.peft.enabled
    name, cautious, decoupled = (
        f"policy.megatron_cfg.optimizer.{key}"
        for key in ("optimizer", "cautious_weight_decay", "decoupled_weight_decay")
    )
    peft = "policy.megatron_cfg.peft.enabled"
    if optimizer.cautious_weight_decay and not optimizer.decouples_decay:
        cause = "Decay that is added to the gradient, as SGD's is by default, cannot be compared with the update."
        yield Problem(cautious, cause, f"Set {decoupled} to true.", (decoupled, name), ({decoupled: True},))
    elif optimizer.votes and not optimizer.decouples_decay:
        cause = "A vote leaves no gradient to add the decay to."
        yield Problem(decoupled, cause, "Set it to true.", (name,), ({decoupled: True},))
    if optimizer.votes and has_adapter:
        cause = "Refused: an adapter's gradients are always summed, and are too small for a vote to save traffic."
        yield Problem(name, cause, "Use signsgd.", (peft,), ({name: "signsgd"},))
    if megatron.distributed_data_parallel_config.reduce_scatter_with_fp32_accumulation:
        key = "policy.megatron_cfg.distributed_data_parallel_config.reduce_scatter_with_fp32_accumulation"
        if has_adapter:
            cause = "Refused: an adapter's gradients are small, and always travel in float32."
            yield Problem(key, cause, "Set it to false.", (peft,), ({key: False},))
        elif optimizer.votes:
            yield Problem(key, "A vote sends signs, not gradients.", "Set it to false.", (name,), ({key: False},))


def _adapter(megatron: MegatronConfig) -> Iterator[Problem]:
    prefix = "policy.megatron_cfg."
    peft, mtp = (f"{prefix}peft.enabled",), f"{prefix}mtp_num_layers"
    if megatron.peft.enabled and not megatron.freeze_moe_router:
        yield Problem(f"{prefix}freeze_moe_router", "Under LoRA the router is frozen too.", "Set it to true.", peft)
    if megatron.peft.enabled and megatron.mtp_num_layers:
        cause = "Refused: adapting the MTP layer is not implemented."
        yield Problem(mtp, cause, "Set it to 0.", peft, ({mtp: 0, f"{prefix}mtp_loss_scaling_factor": 0},))
