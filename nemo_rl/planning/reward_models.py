"""A recipe's reward models. Each is described as a policy would be, so the policy's rules and readers serve for it."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from nemo_rl.config import Config
from nemo_rl.config.problems import Problem, RecipeError, refuse, rewording
from nemo_rl.config.schema.engines import EMBEDDED
from nemo_rl.config.schema.policy import PolicyConfig, RewardModelConfig, TokenizerConfig
from nemo_rl.config.schema.reward_model import RewardModelKeys
from nemo_rl.models.model import Model, read_model
from nemo_rl.planning.activations import Pass
from nemo_rl.planning.frozen import frozen_config
from nemo_rl.planning.hardware import Gpu
from nemo_rl.planning.memory import COMMUNICATOR, CONTEXT, FRAGMENTATION, Memory, Parts, RankMemory
from nemo_rl.planning.parameters import Stage
from nemo_rl.planning.plan import Plan, devices_of, policy_ranks_per_node
from nemo_rl.planning.policy import PolicyLayout, policy_layout, policy_problems

_POLICY_KEY = re.compile(rf"\bpolicy\.(?=({'|'.join(RewardModelKeys.model_fields)})\b)")


@dataclass(frozen=True)
class RewardModelSettings:
    environments: tuple[str, ...]
    config: PolicyConfig
    max_model_len: int | None

    def renamed(self, text: str) -> str:
        """The text with this reward model's keys in place of the policy's."""
        return _POLICY_KEY.sub(lambda _: f"env.{self.environments[0]}.", text)

    def naming_its_keys(self) -> AbstractContextManager[None]:
        return rewording(self._reworded)

    def _reworded(self, problem: Problem) -> Problem:
        return problem.reworded(self.renamed)


@dataclass(frozen=True)
class RewardModelPlan(RewardModelSettings):
    model: Model
    layout: PolicyLayout
    longest: int  # conversation, in tokens

    def summary(self) -> str:
        whose = f"{self.config.model_name} for {', '.join(self.environments)}"
        return f"{whose}: {self.model.parameters:,} parameters; {self.layout.summary()}; up to {self.longest:,} tokens"

    def memory(self) -> Parts:
        """What its fullest rank holds, in every phase of a step."""
        config, layout, by_tokens = self.config, self.layout, self.config.batching_by_tokens
        tokens = (
            max(self.longest, by_tokens.logprob_mb_tokens) if by_tokens else self.longest * config.logprob_batch_size
        )
        stages = []
        for index in range(len(layout.stages)):
            weights = Stage.of(self.model, config.megatron_cfg, layout, index).weight_bytes(config.item_bytes)
            scoring = Pass(self.model.architecture, config, layout, index, tokens, filters=False)
            stages.append((weights, scoring.without_gradients()))
        weights, activations = max(stages, key=sum)
        communicators = sum(size > 1 for size in layout.axes.values())
        overhead = CONTEXT + COMMUNICATOR * communicators + FRAGMENTATION * (weights + activations)
        return {"weights": weights, "activations": activations, "overhead": overhead}


def reward_models_of(config: Config, trains: bool = True) -> list[RewardModelSettings]:
    """Those that score some data. Environments with the same model and settings share one."""
    if config.offline or (trains and config.online.rollout_dumps.read_dir):
        return []
    found: dict[str, RewardModelSettings] = {}
    for name in sorted({source.env_name for _, source in config.data.sources_in_use(trains)}):
        if (env := config.env.get(name)) and env.model_name:
            own = RewardModelSettings((), _as_policy(config.policy, env), env.max_model_len)
            same = found.get(repr(own), own)
            found[repr(own)] = replace(same, environments=(*same.environments, name))
    return list(found.values())


def plan_reward_models(config: Config, trains: bool = True, use_published_sizes: bool = False) -> list[RewardModelPlan]:
    return [_plan(config, settings, use_published_sizes) for settings in reward_models_of(config, trains)]


def beside_reward_models(gpu: Gpu, config: Config, planned: Sequence[RewardModelPlan]) -> Gpu:
    """The GPU as the policy and the engines find it."""
    held = sum(sum(own.memory().values()) for own in planned)
    return replace(gpu, taken=gpu.taken + held * config.cluster.ranks_per_gpu)


def with_reward_models(memory: Memory, config: Config, plan: Plan, planned: Sequence[RewardModelPlan]) -> Memory:
    for held in (own.memory() for own in planned):
        stages = [RankMemory({n: _plus(parts, held) for n, parts in s.phases.items()}, s.host) for s in memory.stages]
        on_host = policy_ranks_per_node(config, plan) * (held["weights"] + held["activations"])
        node = memory.node if plan.on_gpus else _plus(memory.node, {"reward models": on_host})
        memory = replace(memory, stages=stages, node=node)
    return memory


def _plus(parts: Parts, more: Parts) -> Parts:
    return parts | {name: parts.get(name, 0) + size for name, size in more.items()}


def _plan(config: Config, settings: RewardModelSettings, use_published_sizes: bool) -> RewardModelPlan:
    policy, ranks = settings.config, devices_of(config)[0]
    with settings.naming_its_keys():
        model = read_model(policy, use_published_sizes)
        architecture = model.architecture
        if model.has_new_head and not policy.random_init:
            remedy = "Name a model that an rm recipe has trained, or one for sequence classification."
            raise refuse("policy.model_name", "It is a language model, and has no head that gives scores.", remedy)
        if problems := list(policy_problems(policy.megatron_cfg, architecture, ranks, config.cluster.ranks_per_node)):
            raise RecipeError(problems)
        # Another tokenizer, and the template's closing tokens, can make a conversation longer than the policy's.
        longest = settings.max_model_len or min(2 * policy.max_total_sequence_length, architecture.context)
        if longest > architecture.context:
            raise refuse("policy.max_model_len", f"The model's context is {architecture.context} tokens.", "Lower it.")
    layout = policy_layout(policy.megatron_cfg, architecture, ranks)
    return RewardModelPlan(settings.environments, policy, settings.max_model_len, model, layout, longest)


def _as_policy(policy: PolicyConfig, keys: RewardModelKeys) -> PolicyConfig:
    tokenizer = keys.tokenizer.model_dump() | {"name": keys.tokenizer.name or keys.model_name}
    changes: dict[str, object] = {
        "model_name": keys.model_name,
        "model_checksum": None,
        "hf_config_overrides": keys.hf_config_overrides,
        "model_family": None,
        "random_init": keys.random_init,
        "precision": keys.precision or policy.precision,
        "tokenizer": TokenizerConfig.model_validate(tokenizer),
        "reward_model_cfg": RewardModelConfig(enabled=True),
        # No engine runs it, so it is read as transformers reads it.
        "generation": policy.generation.model_copy(update={"backend": EMBEDDED.backend, "vllm_kwargs": {}}),
    }
    return frozen_config(policy, changes, keys.megatron_cfg.model_dump(), keys.batch_size)
