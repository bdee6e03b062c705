"""The default loss: GRPO's clipped policy gradient, and its relatives. docs/algorithm.md has the formulas."""

import torch

from nemo_rl.losses.interface import LossInputs, LossOutputs


def grpo_loss(batch: LossInputs) -> LossOutputs:
    """max(-A r, -A clip(r)), where r is a token's probability over its old one (Shao et al. 2024, DeepSeekMath)."""
    config, advantages = batch.config, batch.advantages
    log_ratio = batch.logprobs - batch.old_logprobs
    if config.sequence_level_importance_ratios:  # GSPO
        log_ratio = batch.response_sum(log_ratio) / batch.response_lengths
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)

    if config.disable_ppo_ratio:  # REINFORCE
        loss = -advantages * batch.logprobs
    elif config.use_cispo:
        loss = -advantages * clipped.detach() * batch.logprobs
    else:
        loss = torch.maximum(-advantages * ratio, -advantages * clipped)
        if config.ratio_clip_c is not None:  # dual clip
            loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * config.ratio_clip_c), loss)

    ratios = {"probs_ratio": ratio, "probs_ratio_clamped": clipped}
    metrics = {name + suffix: values for name, values in ratios.items() for suffix in ("", "_min", "_max")}
    return LossOutputs(loss * batch.importance_weights, metrics)
