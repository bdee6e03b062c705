"""A step's metrics, under NeMo-RL's names."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from nemo_rl.algorithms.advantages import Scored, shaped_reward
from nemo_rl.algorithms.batches import Batch
from nemo_rl.algorithms.rollouts import Group, by_environment, questions_and_answers
from nemo_rl.algorithms.scores import mean_reward, named_rewards, worst
from nemo_rl.algorithms.validation import Validation, validation_metrics
from nemo_rl.config import Config
from nemo_rl.distributed.monitor import NodeMonitor
from nemo_rl.planning.plan import Plan
from nemo_rl.tracking.sinks import Metrics
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import Tracker


class Report:
    def __init__(self, tracker: Tracker, monitor: NodeMonitor, config: Config, plan: Plan, peak_flops: float) -> None:
        self._monitor, self._is_mixed = monitor, len(config.data.environments) > 1
        self._is_async = config.asynchrony.max_age > 0
        self.timer, self.validation_timer = Timer(), Timer()
        self._tracker, self._config, self._plan, self._peak_flops = tracker, config.grpo, plan, peak_flops
        self._step_started = time.perf_counter()

    def start(self, step: int, validation: Validation | None) -> None:
        """Closes the set-up, whose time belongs to no step."""
        self.timer.take()
        self._monitor.start()
        self._tracker.continue_after(step)
        if validation:
            self._tracker.log(step, self._validation(validation))
            self._tracker.keep_samples("val", step, questions_and_answers(validation.groups))
        self._step_started = time.perf_counter()

    def start_again(self, step: int, earlier: Metrics, validation: Validation | None) -> Metrics:
        """In place of `start`, for a run that stopped before that step was validated. Its row is written anew."""
        self.timer.take()
        self._monitor.start()
        self._tracker.continue_after(step, repeats_it=True)
        self._tracker.log(step, metrics := earlier | self._validation(validation))
        if validation:
            self._tracker.keep_samples("val", step, questions_and_answers(validation.groups))
        self._step_started = time.perf_counter()
        return metrics

    def training(self, step: int, batch: Batch, scored: Sequence[Scored], update: Metrics) -> Metrics:
        """What is known as soon as the update is done."""
        train = self._train(step, batch, scored, update)
        train.pop("flops", None)
        return _under("train", train) | {"timing/train/total_step_time": time.perf_counter() - self._step_started}

    def step(
        self, step: int, batch: Batch, scored: Sequence[Scored], update: Metrics, validation: Validation | None
    ) -> Metrics:
        metrics = self._validation(validation)
        seconds = self.timer.take()
        elapsed = time.perf_counter() - self._step_started
        seconds["total_step_time"] = elapsed - metrics.get("timing/validation/total_validation_time", 0)
        train = self._train(step, batch, scored, update)
        performance = self._performance(train, train.pop("flops", 0), seconds)
        seconds["valid_tokens_per_sec_per_gpu"] = (
            train["global_valid_toks"] / seconds["total_step_time"] / self._plan.devices
        )
        metrics = (
            _under("train", train) | metrics | _under("timing/train", seconds) | performance | self._monitor.take()
        )
        self._tracker.log(step, metrics)
        self._tracker.keep_samples("train", step, questions_and_answers(batch.groups))
        if validation:
            self._tracker.keep_samples("val", step, questions_and_answers(validation.groups))
        self._step_started = time.perf_counter()
        return metrics

    def _train(self, step: int, batch: Batch, scored: Sequence[Scored], update: Metrics) -> Metrics:
        ages = _ages(step, batch) if self._is_async else {}
        return self._rollout(batch, scored) | self._by_environment(batch) | update | ages

    def _validation(self, validation: Validation | None) -> Metrics:
        if not validation:
            return {}
        metrics = dict(validation.metrics)
        for name, own in by_environment(validation.groups).items() if self._is_mixed else ():
            metrics |= _under(f"env/{name}", validation_metrics(own))
        return _under("validation", metrics) | _under("timing/validation", self.validation_timer.take())

    def _rollout(self, batch: Batch, scored: Sequence[Scored]) -> Metrics:
        trajectories = [trajectory for group in batch.generated for trajectory in group.trajectories]
        advantages = [entry.advantage for entry in scored]
        prompts, responses = (fmean(len(getattr(t, part)) for t in trajectories) for part in ("prompt", "response"))
        written, truncated = fmean(len(t.logprobs) for t in trajectories), fmean(t.truncated for t in trajectories)
        metrics = {
            "reward": self._mean_reward(batch.generated),
            "filtered_reward": self._mean_reward(batch.groups),
            "advantages/mean": fmean(advantages),
            "advantages/min": min(advantages),
            "advantages/max": max(advantages),
            "total_num_tokens": round((prompts + responses) * len(trajectories)),
            "mean_prompt_length": prompts,
            "mean_gen_tokens_per_sample": written,
            "mean_env_tokens_per_sample": responses - written,
            "mean_total_tokens_per_sample": prompts + responses,
            "truncation_rate": truncated,
            "natural_termination_rate": 1 - truncated,
            "avg_turns_per_sample": fmean(trajectory.turns for trajectory in trajectories),
            "num_gen_batches": batch.rounds,
            "dropped_prompts": batch.dropped_prompts,
            "verifier_failures": sum(trajectory.reward is None for trajectory in trajectories),
        }
        metrics |= _under("reward", named_rewards(batch.generated))
        if any(trajectory.counts for trajectory in trajectories):
            for name in ("tool_calls", "invalid_tool_calls"):
                metrics[f"{name}_per_sample"] = fmean(trajectory.counts.get(name, 0) for trajectory in trajectories)
        return metrics

    def _by_environment(self, batch: Batch) -> Metrics:
        metrics: Metrics = {}
        for name, groups in by_environment(batch.generated).items() if self._is_mixed else ():
            trajectories = [trajectory for group in groups for trajectory in group.trajectories]
            own = {
                "reward": self._mean_reward(groups),
                "share": len(groups) / len(batch.generated),
                "avg_turns_per_sample": fmean(trajectory.turns for trajectory in trajectories),
                "mean_gen_tokens_per_sample": fmean(len(trajectory.logprobs) for trajectory in trajectories),
                "verifier_failures": sum(trajectory.reward is None for trajectory in trajectories),
            }
            metrics |= _under(f"env/{name}", own)
        return metrics

    def _mean_reward(self, groups: Sequence[Group]) -> float:
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        missing = worst(own.reward for own in trajectories)
        scored = (replace(own, reward=missing) if own.reward is None else own for own in trajectories)
        return mean_reward([shaped_reward(own, self._config) for own in scored])

    def _performance(self, train: Metrics, flops: float, seconds: dict[str, float]) -> Metrics:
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
        if flops and self._peak_flops:
            metrics["train_fp_utilization"] = flops / seconds["policy_training"] / self._peak_flops
        return _under("performance", metrics)


def _ages(step: int, batch: Batch) -> Metrics:
    versions = [trajectory.versions for group in batch.groups for trajectory in group.trajectories]
    return {
        "avg_trajectory_age": step - 1 - fmean(own[0] for own in versions),
        "max_trajectory_age": batch.age(step),
        "refitted_in_flight_rate": fmean(own[0] != own[-1] for own in versions),
    }


def _under(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
