"""A whole step: its phases, its tokens a second, its MFU, and what of it was never measured."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nemo_rl.config import Config
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.model import Model
from nemo_rl.planning.flops import Flops
from nemo_rl.planning.hardware import Gpu
from nemo_rl.planning.memory import Memory
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.policy import PolicyLayout
from nemo_rl.planning.timing.caveats import extrapolated, left_out
from nemo_rl.planning.timing.generation import generation_seconds
from nemo_rl.planning.timing.passes import PassTimes
from nemo_rl.planning.timing.rates import Rates
from nemo_rl.planning.timing.refit import refit_seconds
from nemo_rl.planning.timing.work import SampleLengths, Work

GENERATION, TRAINING, REFIT = "generation", "training", "refit"


@dataclass(frozen=True)
class StepTime:
    lengths: SampleLengths
    phases: dict[str, float]  # seconds
    seconds: float  # less than their sum if rollouts are asynchronous
    tokens_per_second: float  # of prompts and responses, a prompt counting once for each response
    mfu: float  # of the training phase, as a run logs it
    extrapolated: list[str]
    left_out: list[str]


def step_time(config: Config, plan: Plan, gpu: Gpu, memory: Memory, lengths: SampleLengths) -> StepTime:
    policy = Passes(config, config.policy, plan.model, Flops(plan.model), plan.policy, gpu, lengths)
    phases = dict(_phases(policy, plan, memory))
    seconds = sum(phases.values())
    if not config.offline and config.asynchrony.max_age:
        seconds -= min(phases.get(GENERATION, 0), seconds - phases.get(GENERATION, 0) - phases[REFIT])
    mfu = policy.training_flops() / phases[TRAINING] / plan.policy.ranks / gpu.flops
    caveats = list(extrapolated(config, plan, gpu)), list(left_out(config, plan))
    return StepTime(lengths, phases, seconds, policy.samples * lengths.total / seconds, mfu, *caveats)


@dataclass(frozen=True)
class Passes:
    """What one model does in a step."""

    config: Config
    settings: PolicyConfig
    model: Model
    flops: Flops
    layout: PolicyLayout
    gpu: Gpu
    lengths: SampleLengths

    @property
    def samples(self) -> int:
        if self.config.offline:
            return self._update_size
        return self.config.online.num_prompts_per_step * self._group

    @property
    def updates(self) -> int:
        return self.samples // self._update_size * (self.config.ppo.ppo_epochs if self.config.ppo else 1)

    @property
    def rates(self) -> Rates:
        return Rates(self.gpu, self.config.cluster.gpus_per_node, self.settings.item_bytes)

    def of_forward(self) -> float:
        return self._times.of_pass(self._work(self.samples, self.layout.data, training=False), training=False)

    def of_update(self) -> float:
        work = self._work(self._update_size, self.layout.data, training=True)
        return self._times.of_pass(work, training=True) + self._times.of_update(work, bool(self.config.offline))

    def training_flops(self) -> float:
        work = self._work(self._update_size, 1, training=True)
        return self.updates * work.micro_batches * self.flops.of_training(work.tokens, work.labels, work.keys)

    def of_other(self, settings: PolicyConfig, model: Model, layout: PolicyLayout) -> "Passes":
        return Passes(self.config, settings, model, Flops(model), layout, self.gpu, self.lengths)

    @property
    def _group(self) -> int:
        if self.config.offline:
            return 1 + (self.config.row_kind == "pairs")
        return self.config.online.num_generations_per_prompt

    @property
    def _update_size(self) -> int:
        return self.settings.train_global_batch_size * (self._group if self.config.offline else 1)

    @cached_property
    def _times(self) -> PassTimes:
        return PassTimes(self.model, self.flops, self.settings.megatron_cfg, self.layout, self.rates)

    def _work(self, samples: int, data: int, training: bool) -> Work:
        return Work.of(self.settings, self.lengths, samples, self._group, data, training)


def _phases(policy: Passes, plan: Plan, memory: Memory) -> Iterator[tuple[str, float]]:
    config = policy.config
    if not config.offline and memory.engine.limits:
        yield GENERATION, generation_seconds(config, plan, policy.flops, memory.engine, policy.lengths, policy.rates)
    needs_old = not config.offline and (policy.updates > 1 or bool(config.online.seq_logprob_error_threshold))
    needs_reference = bool(config.dpo) or (not config.offline and bool(config.loss_fn.reference_policy_kl_penalty))
    if needs_old or needs_reference:
        yield "log-probabilities", (needs_old + needs_reference) * policy.of_forward()
    if plan.teachers:  # each scores the samples of its own environments
        teachers = [policy.of_other(own.teacher.config, own.model, own.layout) for own in plan.teachers]
        yield "teachers", sum(teacher.of_forward() for teacher in teachers) / len(teachers)
    if plan.critic:
        critic = policy.of_other(plan.critic.config, plan.critic.model, plan.critic.layout)
        yield "critic", critic.of_forward() + critic.updates * critic.of_update()
    yield TRAINING, policy.updates * policy.of_update()
    if not config.offline:
        yield REFIT, refit_seconds(config, plan, memory.engine, policy.rates)
    if not config.offline and (moved := _offloaded_bytes(memory)):
        yield "offloading", 2 * moved / policy.gpu.host_link


def _offloaded_bytes(memory: Memory) -> float:
    held = (stage.phases["training"] for stage in memory.stages)
    return max(own["optimizer"] * memory.offload.optimizer + own["weights"] * memory.offload.weights for own in held)
