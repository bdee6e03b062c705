"""Rules that involve several keys of a recipe that has rollouts."""

from collections.abc import Iterator
from pathlib import Path

from nemo_rl.config.critic import ppo_conflicts
from nemo_rl.config.distillation_conflicts import distillation_conflicts
from nemo_rl.config.env_conflicts import env_conflicts
from nemo_rl.config.problems import Problem
from nemo_rl.config.refit_conflicts import delta_refit_conflicts
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.loss import LossConfig


def online_conflicts(config: Config) -> Iterator[Problem]:
    yield from _batches(config)
    yield from _lengths(config)
    yield from _rewards(config)
    yield from _loss(config.loss_fn)
    yield from _environment_names(config)
    yield from env_conflicts(config)
    yield from _asynchrony(config)
    yield from _fp8(config)
    yield from _dumps(config)
    yield from delta_refit_conflicts(config)
    yield from _custom_functions(config)
    yield from ppo_conflicts(config) if config.ppo else distillation_conflicts(config)


def _batches(config: Config) -> Iterator[Problem]:
    grpo, size = config.online, config.policy.train_global_batch_size
    samples = grpo.num_prompts_per_step * grpo.num_generations_per_prompt
    batch_keys = ("policy.train_global_batch_size", "grpo.num_prompts_per_step", "grpo.num_generations_per_prompt")
    one_update = ({batch_keys[0]: samples},)
    if samples % size:
        cause = f"A step has {samples} samples, which updates of {size} do not divide."
        remedy = f"Set {batch_keys[0]} to {samples}, or to a divisor of it."
        yield Problem(batch_keys[0], cause, remedy, batch_keys[1:], one_update)
    elif config.loss_fn.force_on_policy_ratio and samples != size:
        cause = f"It needs one update a step, and this recipe makes {samples // size}."
        remedy = f"Set {batch_keys[0]} to {samples}."
        yield Problem("loss_fn.force_on_policy_ratio", cause, remedy, batch_keys, one_update)
    if grpo.batch_multiplier != 1 and not grpo.use_dynamic_sampling:
        cause, other = "Only dynamic sampling takes extra prompts.", "grpo.use_dynamic_sampling"
        yield Problem("grpo.batch_multiplier", cause, f"Set it to 1, or turn on {other}.", (other,))
    needs_peers = not config.ppo and grpo.learns_from_rewards and not config.loss_fn.positive_example_nll_weight
    if grpo.num_generations_per_prompt == 1 and needs_peers:
        cause = "A response is compared with the others of its group; alone, its advantage is always 0."
        yield Problem("grpo.num_generations_per_prompt", cause, "Use 2 or more.", ("grpo.adv_estimator.name",))
    if config.loss_fn.reference_policy_kl_penalty and grpo.skip_reference_policy_logprobs_calculation:
        cause, other = "The KL penalty needs the reference model.", "loss_fn.reference_policy_kl_penalty"
        key = "grpo.skip_reference_policy_logprobs_calculation"
        yield Problem(key, cause, f"Set {other} to 0.", (other,), ({other: 0},))


def _lengths(config: Config) -> Iterator[Problem]:
    key, other = "policy.generation.vllm_cfg.max_model_len", "policy.max_total_sequence_length"
    length = config.at(other)
    if config.policy.generation.engine.paged_cache and config.at(key) < length:
        cause = f"{config.at(key)} tokens cannot hold one sequence of {length}."
        yield Problem(key, cause, f"Raise {key} to {length}, or lower {other}.", (other,), ({key: length},))
    if (wanted := config.at(key := "policy.generation.max_new_tokens")) > length:
        cause = f"A prompt and its response may have only {length} tokens together, so none gets {wanted} new ones."
        yield Problem(key, cause, f"Raise {other}, or lower {key}.", (other,), ({key: length},))


def _rewards(config: Config) -> Iterator[Problem]:
    grpo = config.online
    for low, high, applies in (
        ("grpo.advantage_clip_low", "grpo.advantage_clip_high", True),
        ("grpo.reward_scaling.source_min", "grpo.reward_scaling.source_max", grpo.reward_scaling.enabled),
        ("grpo.reward_scaling.target_min", "grpo.reward_scaling.target_max", grpo.reward_scaling.enabled),
        ("loss_fn.truncated_importance_sampling_ratio_min", "loss_fn.truncated_importance_sampling_ratio", True),
    ):
        if applies and None not in (config.at(low), config.at(high)) and config.at(low) >= config.at(high):
            yield Problem(low, f"{low} is not below {high} = {config.at(high)}.", "Widen the range.", (high,))
    shaping = grpo.reward_shaping
    by_length = shaping.enabled and shaping.stop_properly_penalty_coef is None
    if by_length and shaping.overlong_buffer_length > shaping.max_response_length:
        key, other = "grpo.reward_shaping.overlong_buffer_length", "grpo.reward_shaping.max_response_length"
        cause = f"The buffer is longer than a whole response ({shaping.max_response_length}), so all are penalised."
        yield Problem(key, cause, f"Shorten {key}.", (other, "grpo.reward_shaping.enabled"))
    policy, key = config.policy, "grpo.reward_shaping.max_response_length"
    longest = policy.generation.max_new_tokens if config.max_turns == 1 else policy.max_total_sequence_length
    if config.agents:  # the branches of an episode may together hold more than one sequence
        longest = policy.generation.max_new_tokens * config.max_turns
    if by_length and (start := shaping.max_response_length - shaping.overlong_buffer_length) >= longest:
        cause = f"The penalty starts after {start} tokens, and no response has more than {longest}."
        involved = ("grpo.reward_shaping.enabled", "policy.generation.max_new_tokens")
        yield Problem(key, cause, f"Set {key} to {longest}.", involved, ({key: longest},))
    metric, threshold = "grpo.stop_at_validation_metric", "grpo.stop_at_validation_threshold"
    if (config.at(metric) is None) != (config.at(threshold) is None):
        yield Problem(metric, f"{metric} and {threshold} work together.", "Set both, or neither.", (threshold,))
    elif config.at(metric) and not grpo.val_period:
        yield Problem(metric, "No validation runs during training.", "Set grpo.val_period.", ("grpo.val_period",))


def _loss(loss: LossConfig) -> Iterator[Problem]:
    def conflict(name: str, other: str, cause: str, remedy: str) -> Problem:
        return Problem(f"loss_fn.{name}", cause, remedy.format(f"loss_fn.{other}"), (f"loss_fn.{other}",))

    sequence, kind = "sequence_level_importance_ratios", "truncated_importance_sampling_type"
    upper, lower = "truncated_importance_sampling_ratio", "truncated_importance_sampling_ratio_min"
    if loss.sequence_level_importance_ratios and loss.token_level_loss:
        yield conflict(sequence, "token_level_loss", "GSPO averages over sequences.", "Set {} to false.")
    if loss.use_cispo:
        if not loss.token_level_loss:
            yield conflict("use_cispo", "token_level_loss", "CISPO averages over tokens.", "Set {} to true.")
        for other in ("ratio_clip_c", sequence, "force_on_policy_ratio", "disable_ppo_ratio"):
            if getattr(loss, other):
                yield conflict("use_cispo", other, f"CISPO cannot be combined with {other}.", "Remove {}.")
    if loss.truncated_importance_sampling_type is None:
        for bound in (upper, lower):
            if getattr(loss, bound) is not None:
                yield conflict(
                    bound, kind, "No kind of truncation is chosen.", "Set {} to tis, icepop or seq-mask-tis."
                )
        return
    if not loss.use_importance_sampling_correction:
        yield conflict(kind, "use_importance_sampling_correction", "There are no weights to truncate.", "Turn on {}.")
    for bound in (upper,) if loss.truncated_importance_sampling_type == "tis" else (upper, lower):
        if getattr(loss, bound) is None:
            yield conflict(kind, bound, "Its bound is missing.", "Set {}.")
    if loss.truncated_importance_sampling_type == "seq-mask-tis" and loss.sequence_level_importance_ratios:
        yield conflict(kind, sequence, "seq-mask-tis keeps a weight for each token.", "Set {} to false.")


def _fp8(config: Config) -> Iterator[Problem]:
    generation, key = config.policy.generation, "loss_fn.use_importance_sampling_correction"
    if generation.rounds_to_fp8 and config.has_policy_gradient and not config.at(key):
        cause = "FP8 rollouts come from a slightly different policy, and the gradient has to be corrected for that."
        involved = tuple(f"policy.generation.vllm_cfg.{name}" for name in ("precision", "kv_cache_dtype"))
        yield Problem(key, cause, "Turn it on.", involved, ({key: True},))


def _dumps(config: Config) -> Iterator[Problem]:
    dumps = config.online.rollout_dumps
    write, read, only = (f"grpo.rollout_dumps.{name}" for name in ("write_dir", "read_dir", "generate_only"))
    folders = [Path(name).expanduser().resolve() for name in (dumps.read_dir, dumps.write_dir) if name]
    if dumps.generate_only and dumps.read_dir:
        yield Problem(only, f"With {read}, nothing is generated.", "Remove one of the two.", (read,))
    elif dumps.generate_only and not dumps.write_dir:
        yield Problem(only, "The rollouts would go nowhere.", f"Set {write}.", (write,))
    elif len(folders) == 2 and folders[0] == folders[1]:
        yield Problem(write, "The run reads its rollouts from there.", "Choose another folder.", (read,))


def _custom_functions(config: Config) -> Iterator[Problem]:
    for section in ("loss_fn", "grpo.adv_estimator"):
        if config.at(f"{section}.options") and not config.at(f"{section}.custom"):
            yield Problem(f"{section}.options", f"They are for {section}.custom, which is not set.", "Set that too.")
    if config.at("grpo.adv_estimator.custom") and not config.online.learns_from_rewards:
        key, cause = "grpo.adv_estimator.name", "With opd, rewards give no advantage, so it would not be called."
        yield Problem("grpo.adv_estimator.custom", cause, f"Set {key} to grpo.", (key,), ({key: "grpo"},))


def _environment_names(config: Config) -> Iterator[Problem]:
    for key, source in config.data.sources_in_use(trains=True):
        if source.env_name not in config.env:
            cause = f"There is no environment called {source.env_name}."
            remedy = f"Define env.{source.env_name}, or use one of: {', '.join(config.env)}."
            yield Problem(f"{key}.env_name", cause, remedy, ("data.default.env_name", f"env.{source.env_name}"))


def _asynchrony(config: Config) -> Iterator[Problem]:
    asynchrony, prompts = config.asynchrony, config.online.prompts_per_round
    if config.at(older := "grpo.async_grpo.enabled") and config.async_rl:
        cause = "The recipe has async_rl as well."
        yield Problem(older, cause, "Keep one of the two.", ("async_rl",), ({older: False},))
    if config.async_rl and (unused := config.async_rl.sampler.unused_key):
        cause = f"The {config.async_rl.sampler.name} sampler does not read it."
        yield Problem(f"async_rl.sampler.{unused}", cause, f"Set {config.async_rl.sampler.age_key} instead.")
    if asynchrony.max_held and asynchrony.max_held < prompts:
        key, cause = "async_rl.max_buffered_rollouts", f"A step takes {prompts} groups."
        yield Problem(key, cause, "Raise it.", fixes=({key: prompts * (asynchrony.max_age + 1)},))
    if not asynchrony.max_age:
        return
    switches, correction = (older, "async_rl"), "loss_fn.use_importance_sampling_correction"
    if config.has_policy_gradient and not config.at(correction):
        cause = "Asynchronous rollouts come from older weights, and the gradient has to be corrected for that."
        yield Problem(correction, cause, "Turn it on.", switches, ({correction: True},))
    if config.at(key := "policy.generation.colocated.enabled"):
        cause = "Asynchronous engines generate while the policy trains, so they need devices of their own."
        yield Problem(key, cause, "Turn it off; on GPUs, set colocated.resources too.", switches, ({key: False},))
    if config.at(key := "policy.generation.colocated.offload_policy"):
        yield Problem(key, "The policy trains while the engines generate.", "Remove it.", switches)
