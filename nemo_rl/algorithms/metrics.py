"""A step's metrics, under NeMo-RL's names."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from nemo_rl.algorithms.advantages import ScoredSample, shaped_reward
from nemo_rl.algorithms.report import StepReport
from nemo_rl.config import Config
from nemo_rl.config.metrics import AGENT_COUNTS, AGENT_FAILURES, TOOL_COUNTS
from nemo_rl.distributed.monitor import NodeMonitor
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.flops import utilisation
from nemo_rl.records.trajectory import Trajectory
from nemo_rl.rollout.batches import RolloutBatch
from nemo_rl.rollout.rollouts import Group, by_environment
from nemo_rl.rollout.samples import logged_samples
from nemo_rl.rollout.scores import mean_reward, named_rewards, worst
from nemo_rl.rollout.validation import Validation
from nemo_rl.runtime.recovery import Restarts
from nemo_rl.tracking.metrics import Metrics, under
from nemo_rl.tracking.samples import LoggedSample
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker

_OWN_SECTIONS = ("critic/", "mismatch/")  # a step's other metrics are under train/


class StepMetrics:
    def __init__(self, tracker: Tracker, config: Config, plan: Plan, peak_flops: float, restarts: Restarts) -> None:
        self._tracker, self._config, self._plan = tracker, config.online, plan
        self._peak_flops, self._restarts = peak_flops, restarts
        self._monitor = NodeMonitor(config.logger, config.cluster)
        # A dump does not say which environment a group had.
        self._is_mixed = len(config.data.environments) > 1 and not config.online.rollout_dumps.read_dir
        self._has_agents = bool(config.agents)
        self._is_async = config.asynchrony.max_age > 0
        self.timer, self.validation_timer = Timer(), Timer()
        self._step_started = time.perf_counter()

    def start(self, step: int, validation: Validation | None, unfinished: Metrics | None = None) -> Metrics:
        """Ends the set-up, whose time belongs to no step. The row of an `unfinished` step is written anew."""
        self.timer.take()
        self._monitor.start()
        self._tracker.continue_after(step, repeats_it=unfinished is not None)
        return self.log_validation(step, validation, unfinished)

    def log_validation(self, step: int, validation: Validation | None, beside: Metrics | None = None) -> Metrics:
        metrics = (beside or {}) | self._validation(validation)
        if validation or beside is not None:
            StepReport(self._tracker, step, metrics, None, validation).log()
        self._step_started = time.perf_counter()
        return metrics

    def before_refit(self, train: Metrics) -> Metrics:
        """The metrics that are known as soon as the update is done."""
        train = {name: value for name, value in train.items() if name != "flops"} | self._restarts.metrics()
        named = {name if name.startswith(_OWN_SECTIONS) else f"train/{name}": value for name, value in train.items()}
        return named | {"timing/train/total_step_time": time.perf_counter() - self._step_started}

    def end_step(
        self,
        step: int,
        batch: RolloutBatch,
        scored: Sequence[ScoredSample],
        train: Metrics,
        validation: Validation | None,
    ) -> StepReport:
        """The next step's time starts here, so whatever logging the report costs is a part of it."""
        validated, seconds = self._validation(validation), self.timer.take()
        metrics = self.before_refit(train) | validated
        elapsed, self._step_started = metrics.pop("timing/train/total_step_time"), time.perf_counter()
        seconds["total_step_time"] = elapsed - validated.get("timing/validation/total_validation_time", 0)
        performance = self._performance(train, seconds)
        rate = train["global_valid_toks"] / seconds["total_step_time"] / self._plan.devices
        metrics |= under("timing/train", seconds | {"valid_tokens_per_sec_per_gpu": rate})
        metrics |= performance | self._monitor.take()
        return StepReport(self._tracker, step, metrics, partial(_training_samples, batch, scored), validation)

    def _validation(self, validation: Validation | None) -> Metrics:
        if not validation:
            return {}
        return under("validation", validation.metrics) | under("timing/validation", self.validation_timer.take())

    def of_rollouts(self, step: int, batch: RolloutBatch, scored: Sequence[ScoredSample]) -> Metrics:
        trajectories = batch.trajectories
        advantages = [entry.advantage for entry in scored]
        prompts, responses = (fmean(len(getattr(t, part)) for t in trajectories) for part in ("prompt", "response"))
        metrics, truncated = self._of_episodes(batch.generated), fmean(t.truncated for t in trajectories)
        metrics |= {
            "filtered_reward": self._mean_reward(batch.groups),
            "advantages/mean": fmean(advantages),
            "advantages/min": min(advantages),
            "advantages/max": max(advantages),
            "total_num_tokens": round((prompts + responses) * len(trajectories)),
            "mean_prompt_length": prompts,
            "mean_env_tokens_per_sample": responses - metrics["mean_gen_tokens_per_sample"],
            "mean_total_tokens_per_sample": prompts + responses,
            "truncation_rate": truncated,
            "natural_termination_rate": 1 - truncated,
            "num_gen_batches": batch.rounds,
            "dropped_prompts": batch.dropped_prompts,
        }
        metrics |= under("reward", named_rewards(batch.generated))
        metrics |= self._counts(trajectories)
        for name, groups in by_environment(batch.generated).items() if self._is_mixed else ():
            metrics |= under(f"env/{name}", self._of_episodes(groups) | {"share": len(groups) / len(batch.generated)})
        return metrics | (_ages(step, batch) if self._is_async else {})

    def _counts(self, trajectories: Sequence[Trajectory]) -> Metrics:
        if not (self._has_agents or any(trajectory.counts for trajectory in trajectories)):
            return {}
        means = TOOL_COUNTS + AGENT_COUNTS * self._has_agents
        metrics = {f"{name}_per_sample": fmean(t.counts.get(name, 0) for t in trajectories) for name in means}
        return metrics | {
            name: sum(t.counts.get(name, 0) for t in trajectories) for name in AGENT_FAILURES * self._has_agents
        }

    def _of_episodes(self, groups: Sequence[Group]) -> Metrics:
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        return {
            "reward": self._mean_reward(groups),
            "avg_turns_per_sample": fmean(t.turns for t in trajectories),
            "mean_gen_tokens_per_sample": fmean(len(trajectory.logprobs) for trajectory in trajectories),
            "verifier_failures": sum(trajectory.reward is None for trajectory in trajectories),
        }

    def _mean_reward(self, groups: Sequence[Group]) -> float:
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        missing = worst(t.reward for t in trajectories)
        scored = (replace(t, reward=missing) if t.reward is None else t for t in trajectories)
        return mean_reward([shaped_reward(t, self._config) for t in scored])

    def _performance(self, train: Metrics, seconds: dict[str, float]) -> Metrics:
        """Without GPUs, a rank counts as one."""
        plan = self._plan
        phases = {
            "": ("total_step_time", plan.devices),
            "generation_": ("generation", plan.engines.ranks),
            "policy_training_": ("policy_training", plan.policy.ranks),
        }
        metrics = {
            f"{name}tokens_per_sec_per_gpu": train["total_num_tokens"] / seconds[phase] / devices
            for name, (phase, devices) in phases.items()
            if phase in seconds
        }
        if flops := train.get("flops"):
            metrics |= utilisation(flops, seconds["policy_training"], plan.policy.ranks, self._peak_flops)
        return under("performance", metrics)


def _training_samples(batch: RolloutBatch, scored: Sequence[ScoredSample]) -> Iterable[LoggedSample]:
    trained = [trajectory for group in batch.groups for trajectory in group.trajectories]
    advantages = {t: entry.advantage for t, entry in zip(trained, scored, strict=True) if entry.sample}
    kept = {group.prompt for group in batch.groups}
    return logged_samples(batch.groups, advantages, [group for group in batch.generated if group.prompt not in kept])


def _ages(step: int, batch: RolloutBatch) -> Metrics:
    sampled = [t.versions for group in batch.groups for t in group.trajectories if len(t.versions)]
    versions = [(own.min(), own.max()) for own in sampled]
    return {
        "avg_trajectory_age": step - 1 - fmean(first for first, _ in versions),
        "max_trajectory_age": batch.age(step),
        "refitted_in_flight_rate": fmean(first != last for first, last in versions),
    }
