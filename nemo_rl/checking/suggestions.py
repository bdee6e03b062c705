"""The valid layouts that fit a cluster, best first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from typing import Any

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.quantised_base import with_quantised_base
from nemo_rl.checking.resources import Resources
from nemo_rl.config import Config
from nemo_rl.config.overrides import as_overrides
from nemo_rl.config.problems import Change, RecipeError
from nemo_rl.models.model import Model
from nemo_rl.planning import engines, policy
from nemo_rl.planning.critic import CriticPlan, critic_problems
from nemo_rl.planning.engine_memory import engine_memory
from nemo_rl.planning.flops import Flops
from nemo_rl.planning.hardware import USABLE, Gpu
from nemo_rl.planning.interleaving import NOT_INTERLEAVED
from nemo_rl.planning.memory import estimate_stage
from nemo_rl.planning.plan import Plan, devices_of
from nemo_rl.planning.reward_models import RewardModelPlan, beside_reward_models, plan_reward_models, with_reward_models
from nemo_rl.planning.teachers import TeacherPlan, plan_teachers, teacher_problems, teachers_of
from nemo_rl.planning.timing.step import Passes
from nemo_rl.planning.timing.work import SampleLengths

SHOWN = 8
_ENGINES_TRIED = 2  # a larger replica leaves more of each GPU to the policy
_LEAST_TOKENS = 512  # of a sequence, on each context-parallel rank
_PREFIX = "policy.megatron_cfg."
_RECOMPUTE, _GRANULARITY = f"{_PREFIX}activation_checkpointing", f"{_PREFIX}recompute_granularity"
_OFFLOAD, _SHARE = f"{_PREFIX}optimizer.optimizer_cpu_offload", f"{_PREFIX}optimizer.optimizer_offload_fraction"
_UTILIZATION = "policy.generation.vllm_cfg.gpu_memory_utilization"


@dataclass(frozen=True)
class Suggestion:
    layout: str
    seconds: float
    peak_memory: float
    overrides: tuple[str, ...]


@dataclass(frozen=True)
class Search:
    subject: Subject
    config: Config  # its layout may be invalid
    model: Model
    gpu: Gpu
    host_memory: float | None
    lengths: SampleLengths | None = None  # by which layouts are ranked; whether they fit is judged at full length

    def best(self) -> list[Suggestion]:
        """A quantised base changes the model a little, so it is suggested only where no layout fits without one."""
        if found := self._fitting():
            return found
        for overrides, subject, diagnosis in with_quantised_base(self.subject, self.config):
            assert diagnosis.recipe and diagnosis.model and diagnosis.model.quantisation
            search = replace(self, subject=subject, config=diagnosis.recipe.config, model=diagnosis.model)
            if found := search._fitting():
                base = f", base in {diagnosis.model.quantisation.form}"
                return [replace(s, layout=s.layout + base, overrides=overrides + s.overrides) for s in found]
        return []

    def _fitting(self) -> list[Suggestion]:
        """Each suggestion is checked as the user would check it, with its overrides on the command line."""
        try:
            reward_models = plan_reward_models(self.config, use_published_sizes=self.subject.use_published_sizes)
        except RecipeError:  # the report says what is wrong with the reward model
            return []
        if (teachers := self._teachers()) is None:
            return []
        tried = [{}] if self.config.offline else islice(self._engines(reward_models), _ENGINES_TRIED)
        found = (list(islice(self._policies(engine, teachers, reward_models), SHOWN)) for engine in tried)
        return next(filter(None, found), [])

    def current_cost(self) -> float | None:
        """The cost of the recipe as it is, if its layout is valid."""
        if not (plan := self.subject.diagnose().plan):
            return None
        return self._cost(self.config, plan)

    def _cost(self, config: Config, plan: Plan) -> float:
        lengths = self.lengths or SampleLengths.of(config)
        return Passes(config, config.policy, self.model, self._flops, plan.policy, self.gpu, lengths).of_update()

    @cached_property
    def _flops(self) -> Flops:
        return Flops(self.model)

    def _teachers(self) -> tuple[TeacherPlan, ...] | None:
        """The teachers in the recipe's layouts, or None if one of those is not valid."""
        config, models, ranks = self.config, self.subject.diagnose().teachers, devices_of(self.config)[0]
        if len(models) < len(teachers_of(config)) or any(teacher_problems(config, self.model, models, ranks)):
            return None
        return plan_teachers(config, models, ranks)

    def _engines(self, reward_models: list[RewardModelPlan]) -> Iterator[Change]:
        """The recipe's own layout if it will do, and then ever larger replicas."""
        config, gpus, per_node = self.config, devices_of(self.config)[1], self.config.cluster.ranks_per_node
        generation, sizes = config.policy.generation, _divisors(gpus)
        shapes = sorted(product(sizes, sizes), key=lambda shape: (max(shape), -shape[1], shape[0] > 8, -shape[0]))
        gpu = beside_reward_models(self.gpu, config, reward_models)
        share = max(0.8, generation.vllm_cfg.gpu_memory_utilization)
        others = ({engines.TENSOR: t, engines.EXPERT: e, engines.PIPELINE: 1, _UTILIZATION: share} for t, e in shapes)
        least = 0
        for change in ({}, *others) if generation.engine.shards else [{}]:
            tried = config.changed(change)
            vllm = tried.policy.generation.vllm_cfg
            size = max(vllm.tensor_parallel_size, vllm.expert_parallel_size) * vllm.pipeline_parallel_size
            if size <= least or any(engines.engine_problems(tried.policy.generation, self.model, gpus, per_node)):
                continue
            if engine_memory(tried, self.model, gpu).cache_tokens >= generation.vllm_cfg.max_model_len:
                least = size
                yield change

    def _policies(
        self, engine: Change, teachers: tuple[TeacherPlan, ...], reward_models: list[RewardModelPlan]
    ) -> Iterator[Suggestion]:
        base, settled = self.config.changed(dict(engine)), set[tuple[int, ...]]()
        gpu = beside_reward_models(self.gpu, base, reward_models)
        of_engine, sharers = engine_memory(base, self.model, gpu), base.cluster.ranks_per_gpu
        critic = self.subject.diagnose().critic if base.ppo else None
        room = USABLE * self.gpu.memory / sharers  # routing is uneven
        for seconds, change, plan in sorted(self._layouts(base, teachers), key=lambda entry: entry[0]):
            layout = plan.policy
            axes = (layout.tensor, layout.context, len(layout.stages), layout.expert)
            config = base.changed(change)
            # Most do not fit, and the longest stage shows that quickly.
            longest = max(range(len(layout.stages)), key=lambda stage: len(layout.stages[stage]))
            if axes in settled:
                continue
            if (stage := estimate_stage(config, plan, longest, of_engine)).peak > room:
                resident = stage.phases.get("refit") or {"weights": stage.phases["training"]["weights"]}
                settled |= {axes} if sum(resident.values()) > room else set()  # no recompute or offload helps there
                continue
            if config.ppo:  # its layout follows the policy's, where the recipe gives it no other
                if not critic or any(critic_problems(config, self.model, critic, layout.ranks)):
                    continue
                plan = replace(plan, critic=CriticPlan.of(config, critic, layout.ranks))
            resources = Resources.of(config, plan, gpu, self.host_memory)
            resources = replace(resources, memory=with_reward_models(resources.memory, config, plan, reward_models))
            overrides = as_overrides({k: v for k, v in {**change, **engine}.items() if v != self.config.at(k)})
            fits = resources.memory.peak <= room and not any(resources.memory_warnings(config, plan))
            if fits and self.subject.diagnose(*overrides).plan:
                settled.add(axes)
                savings = ", recompute" * change[_RECOMPUTE] + ", optimizer offload" * change[_OFFLOAD]
                yield Suggestion(layout.summary() + savings, seconds, sharers * resources.memory.peak, overrides)

    def _layouts(
        self, config: Config, teachers: tuple[TeacherPlan, ...]
    ) -> Iterator[tuple[float, dict[str, Any], Plan]]:
        model, per_node = self.model.architecture, config.cluster.ranks_per_node
        ranks, engine_gpus = devices_of(config)
        generation = config.policy.generation
        engine_layout = engines.EngineLayout(0) if config.offline else engines.engine_layout(generation, engine_gpus)
        colocated = generation.colocated.enabled and not config.offline
        savings = [(saving, config.changed(saving)) for saving in _savings()]
        for stages in _divisors(ranks):
            split = min(policy.valid_splits(model, stages), key=lambda s: (max(s), s[-1], s[0]), default=None)
            sizes = _divisors(ranks // stages) if split else []
            for tensor, context, expert in product(_divisors(per_node), sizes, sizes if model.experts else [1]):
                change: dict[str, Any] = {policy.TENSOR: tensor, policy.CONTEXT: context, policy.PIPELINE: stages}
                change |= policy.split_keys(split or []) | {policy.EXPERT: expert, policy.EXPERT_TENSOR: 1}
                change |= NOT_INTERLEAVED
                fields = {key.removeprefix(_PREFIX): value for key, value in change.items()}
                megatron = config.policy.megatron_cfg.model_copy(update=fields)
                if context * _LEAST_TOKENS > max(config.policy.max_total_sequence_length, _LEAST_TOKENS):
                    continue
                if any(policy.policy_problems(megatron, model, ranks, per_node)):
                    continue
                layout = policy.policy_layout(megatron, model, ranks)
                plan = Plan(self.model, True, colocated, layout, engine_layout, teachers)
                change |= {f"{_PREFIX}moe_token_dispatcher_type": "alltoall"} if expert > 1 else {}
                for saving, saving_config in savings:
                    yield self._cost(saving_config, plan), change | saving, plan


def _savings() -> Iterator[dict[str, Any]]:
    """Each way to trade time for memory."""
    for recomputes, offloads in product((False, True), repeat=2):
        whole = {_GRANULARITY: "full", f"{_PREFIX}recompute_modules": None} if recomputes else {}
        yield {_RECOMPUTE: recomputes, _OFFLOAD: offloads, _SHARE: int(offloads)} | whole


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
