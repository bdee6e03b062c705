"""What a rehearsal has shown, and what it cannot show."""

import math
from collections.abc import Iterator
from typing import Any

from nemo_rl.config import Config
from nemo_rl.models.lora import kind_of
from nemo_rl.models.model import Model
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.reward_models import reward_models_of


def proved(config: Config, steps: list[dict[str, Any]], layouts: list[str], tensors: int) -> Iterator[str]:
    def values(name: str) -> list[float]:
        return [row[f"train/{name}"] for row in steps]

    samples = sum(values("num_valid_samples"))
    validations = sum("timing/validation/total_validation_time" in row for row in steps)
    done = f"in {len(steps)} steps, and {validations} validation(s)"
    if config.offline:
        tokens, dropped = sum(values("global_valid_toks")), sum(values("dropped_rows"))
        yield f"Data: {samples} {config.row_kind} with {tokens} trained tokens {done}. {dropped} row(s) were dropped."
    else:
        yield f"Generation and rewards: {samples} responses {done}."
    yield f"Training at {', then '.join(layouts)}, with gradient norms of {min(values('grad_norm')):.2g} or more."
    if config.dpo:
        first = values("preference_loss")[0]
        yield f"The reference model: the first preference loss is {first:.4f}, and ln 2 is {math.log(2):.4f}."
    if not config.offline:
        yield (
            f"A verified refit after every step. Sampler and trainer agree: token_mult_prob_error is at most "
            f"{max(values('token_mult_prob_error')):.5f}."
        )
    yield f"Saving, and resuming {len(layouts) - 1} time(s)."
    yield f"Export: {tensors} tensors, with the names and shapes that the model's config asks for."


def features_proved(config: Config, model: Model, teachers_layouts: list[str]) -> Iterator[str]:
    if (section := config.on_policy_distillation).enabled:
        layouts = ", and ".join(dict.fromkeys(teachers_layouts))
        yield f"Distillation by the {section.kl_type} KL over {section.kl_over}, from teachers at {layouts}."
    for own in reward_models_of(config):
        yield f"A reward model scores the conversations of {', '.join(own.environments)}."
    if config.agents:
        yield f"Agents call the policy through the endpoint, and are trained on, in {', '.join(config.agents)}."
    if model.lora:
        kinds = len(set(map(kind_of, model.lora.targets)))
        use = "training adapts" if config.offline else "the engine applies"
        yield f"LoRA: {use} each of {kinds} kind(s) of target, and the adapter exports to PEFT."
    if base := model.quantisation:
        source = "read from a checkpoint in that form" if base.is_published else "quantised as it loads"
        yield f"A frozen base in {base.form}, {source}."
    if config.policy.megatron_cfg.indexer_loss_coeff:
        yield "The indexer's own loss, which trains its adapter."
    if config.policy.router_replay.enabled:
        yield "Routing replay, of the experts that the engine chose."
    if "selections" in config.policy.replay_kinds:
        yield "Indexer replay, of the keys that the engine selected."
    if "kept_sets" in config.policy.replay_kinds:
        yield "Sampling replay, of the tokens that top-k and top-p kept."
    if config.policy.megatron_cfg.fp8_cfg.enabled:
        yield "Training with products that are rounded to FP8, forward and backward."
    if config.policy.generation.in_fp8:
        yield "Rollouts from weights that are rounded to FP8, with importance correction."


def unproved(config: Config, tiny: Config, plan: Plan, ran_on_gpus: bool) -> Iterator[str]:
    yield "That the real weights load, and that the model learns."
    if plan.on_gpus:
        yield "Memory, which `nemo-rl check` estimates, and speed."
    if ran_on_gpus:
        yield from ["The network, and the axes together at their real sizes."] * (plan.devices > 1)
        return
    if plan.on_gpus:
        error = "rounding" if config.offline else "the sampler-trainer error"
        yield f"The Triton kernels, and {error} in {config.policy.precision}."
    if plan.on_gpus and plan.devices > 1:
        yield "NCCL, the network, and the axes together at their real sizes."
    if config.policy.generation.engine != tiny.policy.generation.engine:
        yield "vLLM: its model, its layout, its arguments' values, its sleep and its cache."
    if plan.on_gpus and config.policy.megatron_cfg.fp8_cfg.enabled:
        yield "The FP8 kernels. A CPU rounds as they do, and multiplies in float32."
    if config.policy.generation.exact:
        yield "That the sampler's and the trainer's log-probabilities are equal to the bit."
    if config.policy.generation.speculation:
        yield "Speculative decoding, which the embedded engine lacks."
