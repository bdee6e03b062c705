"""PPO's critic in the plan. It is described as a policy would be, so the policy's rules and readers serve for it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from nemo_rl.config import Config
from nemo_rl.config.critic import in_critics_words
from nemo_rl.config.problems import Problem, rewording
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.model import Model, read_model
from nemo_rl.planning.fp8_training import fp8_training_problems
from nemo_rl.planning.indexer import indexer_loss_problems
from nemo_rl.planning.policy import AXIS_KEYS, PolicyLayout, policy_layout, policy_problems
from nemo_rl.planning.quantised_base import base_layout_problems


@dataclass(frozen=True)
class CriticPlan:
    config: PolicyConfig
    model: Model
    layout: PolicyLayout
    shares_base: bool

    @classmethod
    def of(cls, config: Config, model: Model, ranks: int) -> "CriticPlan":
        settings = config.critic
        assert config.value and settings
        layout = policy_layout(settings.megatron_cfg, model.architecture, ranks)
        return cls(settings, model, layout, config.value.share_base)

    def summary(self) -> str:
        adapter = f"an adapter of {self.model.adapter_parameters:,} parameters and a value head"
        if self.shares_base:
            return f"{adapter} on the policy's base"
        whole = f"a model of {self.model.parameters:,} parameters ({self.layout.summary()})"
        return f"{adapter} on {whole}" if self.model.lora else whole


def naming_critics_keys() -> AbstractContextManager[None]:
    """Problems that are found inside name the critic's keys, and not the policy's."""
    return rewording(lambda problem: problem.reworded(in_critics_words))


def read_critic(config: Config) -> Model | None:
    with naming_critics_keys():
        return read_model(config.critic) if config.critic else None


def critic_problems(config: Config, policy: Model | None, critic: Model | None, ranks: int) -> Iterator[Problem]:
    """Without a model, only the problems that do not depend on it. Those that repeat the policy's are left out."""
    if not (settings := config.critic):
        return

    def of_layout(own: PolicyConfig, model: Model | None) -> list[Problem]:
        architecture = model.architecture if model else None
        problems = policy_problems(own.megatron_cfg, architecture, ranks, config.cluster.ranks_per_node)
        of_model = [*fp8_training_problems(own, model), *base_layout_problems(own, model, False)] if model else []
        return [*problems, *of_model, *indexer_loss_problems(own.megatron_cfg, model)]

    known = of_layout(config.policy, policy)
    yield from (problem.reworded(in_critics_words) for problem in of_layout(settings, critic) if problem not in known)
    has_other_axes = any(config.at(key) != config.at(in_critics_words(key)) for key in AXIS_KEYS.values())
    if has_other_axes and settings.megatron_cfg.moe_enable_deepep and config.policy.megatron_cfg.moe_enable_deepep:
        key = "value.megatron_cfg.moe_enable_deepep"
        cause = "A process has one DeepEP buffer, which is for the policy's layout."
        yield Problem(key, cause, "Set it to false, or give the critic the policy's layout.", fixes=({key: False},))
    if not (policy and critic):
        return
    ours, theirs = policy.architecture, critic.architecture
    if theirs.vocab_size < ours.vocab_size:
        cause = (
            f"Refused: the critic reads the policy's token ids, and has {theirs.vocab_size} of its {ours.vocab_size}."
        )
        yield Problem("value.model_name", cause, "Use a critic with the policy's tokenizer and vocab_size.")
    if theirs.context < config.at(key := "policy.max_total_sequence_length") <= ours.context:
        cause = f"The critic's context is {theirs.context} tokens."
        yield Problem(key, cause, "Lower it.", ("value.model_name",), ({key: theirs.context},))
