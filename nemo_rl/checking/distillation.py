"""Warnings about distillation: keys that do nothing in the form of it that a recipe has, and what will be slow."""

from collections.abc import Iterator

from nemo_rl.checking.resources import decimal_size
from nemo_rl.config.problems import Problem
from nemo_rl.config.recipe import Recipe
from nemo_rl.config.schema import schema_keys
from nemo_rl.config.schema.distillation import DISTILLATION, TEACHERS
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.teacher_memory import step_lesson_bytes
from nemo_rl.planning.teachers import teachers_of

_MANY_BYTES = 20e9
_OF_REWARDS = (
    "grpo.normalize_rewards", "grpo.use_leave_one_out_baseline", "grpo.reward_scaling.enabled",
    "grpo.reward_shaping.enabled",
)  # fmt: skip
_OF_ADVANTAGES = (
    "grpo.advantage_clip_low", "grpo.advantage_clip_high", "loss_fn.ratio_clip_min", "loss_fn.ratio_clip_max",
    "loss_fn.ratio_clip_c", "loss_fn.sequence_level_importance_ratios", "loss_fn.use_cispo",
    "loss_fn.disable_ppo_ratio", "loss_fn.use_importance_sampling_correction",
)  # fmt: skip


def distillation_advice(recipe: Recipe, plan: Plan | None) -> Iterator[Problem]:
    config = recipe.config
    if not config.on_policy_distillation.enabled:
        return
    yield from _keys_without_effect(recipe)
    for own in (teacher for teacher in teachers_of(config) if teacher.config.random_init):
        cause = f"The teacher for {', '.join(own.environments)} has random weights, and nothing to teach."
        remedy = f"Name a trained one with ++{TEACHERS}.{own.environments[0]}=FOLDER."
        yield Problem(own.renamed("policy.random_init"), cause, remedy)
    if plan and (size := step_lesson_bytes(config, plan)) > _MANY_BYTES:
        cause = f"Up to {decimal_size(size)} of the teachers' scores pass through the driver in each step."
        yield Problem(f"{DISTILLATION}.kl_over", cause, "Compare fewer tokens with top_k, or take smaller steps.")


def _keys_without_effect(recipe: Recipe) -> Iterator[Problem]:
    config, section, idle = recipe.config, recipe.config.on_policy_distillation, dict[str, str]()
    if section.kl_over != "top_k":
        idle[f"{DISTILLATION}.topk_logits_k"] = "kl_over is not top_k"
    if section.kl_type != "mixed":
        idle[f"{DISTILLATION}.mixed_kl_weight"] = "kl_type is not mixed"
    if not config.grpo.learns_from_rewards:
        idle |= dict.fromkeys(_OF_REWARDS, "grpo.adv_estimator.name is opd")
    if not config.has_policy_gradient:
        idle |= dict.fromkeys(_OF_ADVANTAGES, f"the KL over {section.kl_over} is the only objective")
    for key, reason in idle.items():
        if config.at(key) != schema_keys()[key].default:
            yield Problem(key, f"It has no effect on the update while {reason}.", "Remove it.")
