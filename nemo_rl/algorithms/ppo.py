"""PPO: an updater whose advantages come from a critic, which it trains beside the policy."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from nemo_rl.algorithms.advantages import ScoredSample
from nemo_rl.algorithms.gae import estimate_by_branch, explained_variance, normalised
from nemo_rl.algorithms.update import COUNTS, Samples, Updater, combined, summarised
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.data.tokenizer import Tokenizer, load_tokenizer
from nemo_rl.errors import RunError
from nemo_rl.losses.mismatch import ERROR
from nemo_rl.losses.value import ValueLoss
from nemo_rl.planning.critic import naming_critics_keys
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.critic.group import Critic
from nemo_rl.policy.critic.spec import ActorCriticSpec
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.trajectory import Sample, masks_by_branch
from nemo_rl.runtime.guard import Guard
from nemo_rl.runtime.specs import policy_spec
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.metrics import Metrics, under
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)


def with_critic(policy: PolicySpec, config: Config, plan: Plan, tokenizer: Tokenizer) -> ActorCriticSpec:
    """Checks the critic's tokenizer and tensors before a worker starts."""
    assert plan.critic
    settings = plan.critic.config
    with naming_critics_keys():
        if settings.model_name != config.policy.model_name and not settings.random_init:
            theirs = load_tokenizer(settings.tokenizer, plan.critic.model.architecture.vocab_size)
            if theirs.get_vocab() != tokenizer.hf.get_vocab():
                cause = "Refused: the critic reads the policy's token ids, and its tokenizer gives them other meanings."
                raise refuse("policy.model_name", cause, "Use a critic with the policy's tokenizer.")
        # A shared base may have an earlier run's adapter merged in already.
        may_go_on = policy.continues_adapter or not plan.critic.shares_base
        critic = policy_spec(*plan.of_critic(config), resumes=policy.resumes, may_go_on=may_go_on)
    if plan.critic.shares_base and policy.continues_adapter and not critic.continues_adapter:
        logger.warning("The critic's adapter differs from the earlier run's, so it starts from that run's base model.")
    return ActorCriticSpec(
        **vars(policy), critic=replace(critic, keeps_reference=False), shares_base=plan.critic.shares_base
    )


class PpoUpdater(Updater):
    def __init__(self, config: Config, workers: WorkerGroups, guard: Guard, timer: Timer) -> None:
        super().__init__(config, workers, guard, timer)
        assert config.ppo and config.value and config.value_loss_fn
        self._ppo, self._value, self._value_loss = config.ppo, config.value, config.value_loss_fn
        self._critic = Critic(workers.policy)
        self._epochs = config.ppo.ppo_epochs
        self._idle_steps = config.ppo.policy_training_start_step

    async def _completed(self, samples: Samples, scored: Sequence[ScoredSample]) -> Samples:
        with self.timer("value_inference"):
            values = await self._critic.values(list(samples.values()))
        if not all(np.isfinite(own).all() for own in values):
            raise RunError("The critic's values are not finite.\n  Lower value.megatron_cfg.optimizer.lr.")
        with self.timer("advantage_calculation"):
            gae, bounds = self._ppo.adv_estimator, (self._ppo.advantage_clip_low, self._ppo.advantage_clip_high)
            estimates = [
                estimate_by_branch(sample.columns["reward"], own.astype(np.float64), masks_by_branch(sample), gae)
                for sample, own in zip(samples.values(), values, strict=True)
            ]
            advantages = [own.advantages for own in estimates]
            advantages = normalised(advantages) if gae.normalize_advantages else advantages
            result = {}
            for index, old, estimated, advantage in zip(samples, values, estimates, advantages, strict=True):
                clipped = np.clip(advantage, *bounds)
                columns = {"advantage": clipped, "returns": estimated.returns, "old_values": old}
                result[index] = replace(samples[index], columns=samples[index].columns | columns)
                scored[index].advantage = float(clipped.mean())
        return result

    async def _updates(
        self, step: int, samples: Samples, count: int, guard: Guard, dump_batch: Callable[[], Path]
    ) -> Metrics:
        """The policy goes first, so that the guard has its say before the critic changes too."""
        trains_policy = step > self._idle_steps
        of_policy = self._batches(samples, count, self._update_size) * self._epochs * trains_policy
        of_critic = self._batches(samples, count, self._value.train_global_batch_size) * self._epochs
        self.updates_left = len(of_policy) + len(of_critic)
        with self.timer("policy_training"):
            if trains_policy:
                metrics = summarised([await self._update(step, part, guard, dump_batch) for part in of_policy])
                metrics |= {name: metrics[name] // self._epochs for name in COUNTS if name != "flops"}
            else:
                metrics = await self._evaluate(step, list(samples.values()), guard)
        with self.timer("value_training"):
            results = [await self._update_critic(step, part, dump_batch) for part in of_critic]
        applied = [result for result in results if result]
        skipped = {"skipped_updates": len(results) - len(applied)} if len(applied) < len(results) else {}
        return metrics | under("critic", combined(applied) | skipped) | _of_estimates(samples)

    async def _evaluate(self, step: int, samples: list[Sample], guard: Guard) -> Metrics:
        """While only the critic trains, the guard still judges the rollouts, and the policy's metrics are logged."""
        loss, needed = self._loss(samples)
        needed = await self._with_current(needed, loss, training=False)
        result = await self.workers.policy.evaluate(needed, self._sampling, loss)
        await self._judge(step, needed, result.statistics.pop(ERROR), guard)
        return self._statistics(result, samples, loss, {"grad_norm": 0.0, "lr": 0.0})

    async def _update_critic(self, step: int, samples: list[Sample], dump_batch: Callable[[], Path]) -> Metrics:
        """The result is empty if the update is skipped."""
        loss = ValueLoss(self._value_loss, sum(len(sample.columns["returns"]) for sample in samples))
        statistics = await self._critic.forward_backward(samples, loss)
        update = await self.apply(
            step,
            statistics["loss"],
            lambda: f"It is the critic's, and its rollouts are in {dump_batch()}.",
            self._critic.step,
        )
        return statistics | asdict(update) if update else {}


def _of_estimates(samples: Samples) -> Metrics:
    advantages, values, returns = (
        np.concatenate([sample.columns[name] for sample in samples.values()], dtype=np.float64)
        for name in ("advantage", "old_values", "returns")
    )
    return {
        "advantages/mean": float(advantages.mean()),
        "advantages/min": float(advantages.min()),
        "advantages/max": float(advantages.max()),
        "critic/explained_var": explained_variance(values, returns),
        "critic/values_mean": float(values.mean()),
        "critic/returns_mean": float(returns.mean()),
    }
