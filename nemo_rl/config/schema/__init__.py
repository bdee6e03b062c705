"""The config schema, with one file for each section. It holds every default, and its docstrings are the reference."""

import operator
import re
from functools import reduce
from typing import Any

from pydantic import Field

from nemo_rl.config.schema.algorithms import ALGORITHMS, CRITIC_KEYS, ROLLOUT_KEYS
from nemo_rl.config.schema.asynchrony import AsyncGrpo, Asynchrony, AsyncRl
from nemo_rl.config.schema.checkpointing import CheckpointingConfig
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.data import DataConfig, Kind
from nemo_rl.config.schema.distillation import DistillationConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.grpo import GrpoConfig, OnlineConfig
from nemo_rl.config.schema.logger import LoggerConfig
from nemo_rl.config.schema.loop import LoopConfig
from nemo_rl.config.schema.loss import LossConfig
from nemo_rl.config.schema.offline import DpoConfig, OfflineConfig, RmConfig, SftConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.ppo import PpoConfig, ValueConfig, ValueLossConfig
from nemo_rl.config.schema.section import Section, inert, keys_of, switched_off
from nemo_rl.config.secrets import with_references
from nemo_rl.config.tree import Tree


class Config(Section):
    grpo: GrpoConfig | None = None
    """A recipe has one of these sections, which chooses its algorithm. Without any, it is GRPO."""
    ppo: PpoConfig | None = None
    """This chooses [PPO with a critic](ppo.md)."""
    sft: SftConfig | None = None
    """This chooses [supervised fine-tuning](post-training.md#sft)."""
    dpo: DpoConfig | None = None
    """This chooses [direct preference optimization](post-training.md#dpo)."""
    rm: RmConfig | None = None
    """This trains a [reward model](post-training.md#reward-models)."""
    loss_fn: LossConfig
    policy: PolicyConfig
    value: ValueConfig | None = None
    """This describes PPO's [critic](ppo.md#the-critic)."""
    value_loss_fn: ValueLossConfig | None = None
    """This sets the loss of PPO's critic."""
    on_policy_distillation: DistillationConfig
    data: DataConfig
    env: dict[str, EnvConfig] = Field(default={"math": {}})  # type: ignore[dict-item]
    """This holds the environments by name. A data set chooses one with `env_name`."""
    checkpointing: CheckpointingConfig
    logger: LoggerConfig
    cluster: ClusterConfig
    async_rl: AsyncRl | None = None
    """This is NeMo-RL's newer form of `grpo.async_grpo`. Set one of the two."""

    reward_penalties: Any = switched_off("penalties belong in your own reward function")
    data_plane: Any = inert("trajectories travel through Ray")
    git_meta: Any = inert("a launcher's note")
    container: Any = inert("a launcher's note")
    environment_digests: Any = inert("a checkpoint's note")

    @property
    def algorithm(self) -> str:
        return next(name for name in ALGORITHMS if getattr(self, name))

    @property
    def loop(self) -> LoopConfig:
        """The algorithm's section."""
        return self.offline or self.online

    @property
    def offline(self) -> OfflineConfig | None:
        return self.sft or self.dpo or self.rm

    @property
    def online(self) -> OnlineConfig:
        section = self.grpo or self.ppo
        assert section, f"{self.algorithm} has no rollouts"
        return section

    @property
    def critic(self) -> PolicyConfig | None:
        return self.value.as_policy(self.policy) if self.value else None

    @property
    def row_kind(self) -> Kind:
        return "conversations" if self.sft else "pairs" if self.offline else "prompts"

    @property
    def keeps_reference(self) -> bool:
        """Whether a KL penalty needs the starting weights throughout the run."""
        return not self.offline and self.loss_fn.reference_policy_kl_penalty > 0

    def in_own_words(self, text: str) -> str:
        """Our code calls the algorithm's keys `grpo.…`. This gives them the name that they have in the recipe."""
        text = text.replace("grpo.async_grpo", "ppo.async_ppo") if self.ppo else text
        return re.sub(rf"\bgrpo(?=\.({'|'.join(GrpoConfig.model_fields)})\b)", self.algorithm, text)

    def at(self, key: str) -> Any:
        """None for a key of a section that the recipe's algorithm does not have."""
        own = self.in_own_words(key)
        if (key in keys_of(Config) and own not in keys_of(Config)) or getattr(self, own.partition(".")[0]) is None:
            return None
        return reduce(getattr, own.split("."), self)

    def functions(self) -> dict[str, str]:
        """The import path of every function of the user's that a run calls, by its key."""
        paths = {key: self.at(key) for key in ("loss_fn.custom", "grpo.adv_estimator.custom") if self.at(key)}
        section = self.on_policy_distillation
        teachers = {f"teacher_overrides.{alias}": teacher for alias, teacher in section.teacher_overrides.items()}
        families = {key: self.at(f"{key}.model_family") for key in ("policy", "value")}
        for key, teacher in (teachers | {"default_teacher_cfg": section.default_teacher_cfg}).items():
            families[f"on_policy_distillation.{key}"] = teacher.model_family if section.enabled else None
        paths |= {f"{key}.model_family": path for key, path in families.items() if path}
        for name in filter(self.env.__contains__, self.data.environments):
            paths |= {f"env.{name}.{key}": path for key, path in self.env[name].functions().items()}
        return paths

    @property
    def longest_prompt(self) -> int:
        return min(self.data.max_input_seq_length, self.policy.max_total_sequence_length - 1)

    @property
    def agents(self) -> dict[str, EnvConfig]:
        """The environments in use that have an agent."""
        return {name: env for name, env in self.env.items() if env.has_agent and name in self.data.environments}

    def agent_scripts(self) -> dict[str, str]:
        """The Python file that each agent's command runs, by the key of that word."""
        scripts = ((name, env.script) for name, env in self.agents.items())
        return {f"env.{name}.command.{script[0]}": script[1] for name, script in scripts if script}

    @property
    def max_turns(self) -> int:
        """The most responses that an episode may have, in any environment."""
        return max([self.online.max_rollout_turns, *(env.max_calls for env in self.agents.values())])

    @property
    def training_environments(self) -> list[str]:
        return sorted({source.env_name for _, source in self.data.sources("train")})

    @property
    def has_policy_gradient(self) -> bool:
        """Whether sampled tokens have advantages. Without them there is no ratio to clip or to correct."""
        if self.offline:
            return False
        return self.online.learns_from_rewards or self.on_policy_distillation.kl_over == "sampled_token"

    @property
    def asynchrony(self) -> Asynchrony:
        section = self._async_section or self.async_rl
        return section.asynchrony() if section else Asynchrony()

    @property
    def max_engine_restarts(self) -> int:
        limit = self._async_section.max_generation_failures if self._async_section else None
        return self.cluster.max_engine_restarts if limit is None else limit

    @property
    def _async_section(self) -> AsyncGrpo | None:
        return self.at("grpo.async_grpo") if self.at("grpo.async_grpo.enabled") else None

    def with_correction_decided(self) -> "Config":
        """Decides `use_importance_sampling_correction` where it is null: on if sampler and trainer differ."""
        policy, loss = self.policy, self.loss_fn
        if loss.use_importance_sampling_correction is not None:
            return self
        is_rounded = "bfloat16" in (policy.precision, policy.engine_precision)
        is_on = policy.generation.rounds_to_fp8 or self.asynchrony.max_age > 0
        # GSPO's weight is a product over a response, which rounding alone takes towards 0 in a long one.
        is_on = is_on or (is_rounded and not loss.sequence_level_importance_ratios)
        decided = loss.model_copy(update={"use_importance_sampling_correction": is_on and self.has_policy_gradient})
        return self.model_copy(update={"loss_fn": decided})

    def changed(self, changes: dict[str, Any]) -> "Config":
        """A copy with new values for some dotted keys. Keys whose defaults followed those keep their values.

        The exception is a critic's key that has the same value as the policy's, which changes along with it.
        """
        values = self.model_dump(exclude_unset=True)
        twins = {
            key: "value" + key.removeprefix("policy") for key in changes if self.value and key.startswith("policy.")
        }
        alike = (key for key, twin in twins.items() if twin in keys_of(Config) and self.at(twin) == self.at(key))
        for key, value in ({twins[key]: changes[key] for key in alike} | changes).items():
            *sections, name = self.in_own_words(key).split(".")
            reduce(operator.getitem, sections, values)[name] = value
        return Config.model_validate(values)

    def settings(self) -> dict[str, Any]:
        """The config as a recipe that loads to it again, for logs. `env_vars` may hold secrets, and are left out."""
        hidden: Any = {"policy": {"megatron_cfg": {"env_vars"}, "generation": {"vllm_cfg": {"env_vars"}}}}
        hidden["value"] = {"megatron_cfg": {"env_vars"}}
        values = Tree(self.model_dump(mode="json", exclude_unset=True, exclude=hidden))
        values.remove({*ALGORITHMS, *(ROLLOUT_KEYS if self.offline else ())} - {self.algorithm})
        values.remove(() if self.ppo else CRITIC_KEYS)
        return with_references(values.values)
