"""What `check` says of a quantised base: its size, and the forms that a LoRA recipe without one could take."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_rl.checking.diagnosis import Diagnosis, Subject
from nemo_rl.checking.resources import decimal_size
from nemo_rl.config import Config
from nemo_rl.config.overrides import as_overrides
from nemo_rl.models.model import Model
from nemo_rl.models.saved import BASE_PRECISION
from nemo_rl.models.table import Role

_ENGINE_PRECISION = "policy.generation.vllm_cfg.precision"
_FORMS = ("fp8", "int4", "mxfp4", "nf4")  # in the order of preference: vLLM holds NF4 in bfloat16


def with_quantised_base(subject: Subject, config: Config) -> Iterator[tuple[tuple[str, ...], Subject, Diagnosis]]:
    """For each form that the model can be held in: the overrides, and the recipe with them."""
    peft = config.policy.megatron_cfg.peft
    for form in _FORMS if peft.enabled and not peft.base_precision else ():
        overrides = as_overrides({BASE_PRECISION: form})
        found = subject.diagnose(*overrides)
        if any(error.key == _ENGINE_PRECISION for error in found.errors) and form == "fp8":  # as published FP8 needs
            overrides += as_overrides({_ENGINE_PRECISION: "fp8"})
            found = subject.diagnose(*overrides)
        if found.model and not any(error.key in (BASE_PRECISION, _ENGINE_PRECISION) for error in found.errors):
            yield overrides, replace(subject, overrides=[*subject.overrides, *overrides]), found


def base_bytes(model: Model, item: int) -> int:
    """Of the whole frozen base, as one rank would hold it."""
    held = model.quantisation
    return sum(
        model.copies(w) * (held.held_bytes(w) if held and held.covers(w) else w.size * (4 if w.float32 else item))
        for w in model.served_outline
        if w.role is not Role.CARRIED
    )


def base_summary(config: Config, model: Model) -> str | None:
    if not (held := model.quantisation):
        return None
    policy, source = config.policy, "as it is published" if held.is_published else "quantised as it loads"
    share = sum(w.size * model.copies(w) for w in model.served_outline if held.covers(w)) / model.parameters
    ours, plain = (base_bytes(own, policy.item_bytes) for own in (model, replace(model, quantisation=None)))
    is_expanded = held.form == "nf4" and policy.generation.engine.shards and not config.offline
    return (
        f"{share:.1%} of the parameters in {held.form}, {source}: "
        f"{decimal_size(ours)}, against {decimal_size(plain)} in {policy.precision}"
        + ". vLLM has no NF4 and holds it at full size, so int4 would need less"
        * is_expanded
    )
