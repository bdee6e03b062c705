"""Breaking a step's mismatch down, by removing one cause after another from a sample of its responses."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nemo_rl.algorithms.mismatch import causes
from nemo_rl.algorithms.mismatch.causes import Assessment, Presence
from nemo_rl.algorithms.mismatch.quantisation import EngineRounding, quantisation
from nemo_rl.algorithms.mismatch.resampling import resampled
from nemo_rl.algorithms.mismatch.rescoring import Errors, Rescoring
from nemo_rl.config import Config
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample
from nemo_rl.rollout.batches import RolloutBatch
from nemo_rl.runtime.recovery import Recovery
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.breakdown import NEGLIGIBLE, Breakdown, Cause, MismatchPart
from nemo_rl.tracking.metrics import Metrics
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)


@dataclass
class MismatchMeter:
    """It runs before a step's updates, while the engines and the policy have the same weights."""

    config: Config
    workers: WorkerGroups
    recovery: Recovery
    rounding: EngineRounding
    limit: float  # the guard's, for tokens that are not stale
    log_folder: Path
    timer: Timer
    _latest: Breakdown | None = None

    async def metrics_if_due(self, step: int, batch: RolloutBatch) -> Metrics:
        """The first to be measured is the first step whose responses can be as old as those of any other."""
        period = self.config.online.mismatch_breakdown.period
        is_due = period and (step % period == 0 or step == 1 + self.config.asynchrony.max_age)
        return breakdown.metrics() if is_due and (breakdown := await self.measure(step, batch)) else {}

    async def measure(self, step: int, batch: RolloutBatch) -> Breakdown | None:
        """None if the step has no generated token, or a log-probability is not finite."""
        if self._latest and self._latest.step == step:
            return self._latest
        random = np.random.default_rng([self.config.online.seed, step])
        if not (samples := _chosen(batch, self.config.online.mismatch_breakdown.num_responses, random)):
            return None
        with self.timer("logprob_inference_prep"):
            await self.workers.give_to_policy()
        try:
            with self.timer("mismatch_breakdown"):
                self._latest = await self._break_down(step, batch.age(step), samples, random)
        except FloatingPointError:
            logger.warning("Step %d's mismatch cannot be broken down: a log-probability is not finite.", step)
            return None
        self._latest.save(self.log_folder)
        return self._latest

    async def _break_down(self, step: int, age: int, samples: list[Sample], random: np.random.Generator) -> Breakdown:
        config, policy = self.config, self.workers.policy
        model, sampling = policy.spec.model.architecture, Sampling.of(config.policy.generation)
        switchable: dict[Cause, Assessment] = {
            "routing": causes.routing(config, model),
            "indexer": causes.indexer(config, model, samples),
            "quantisation": quantisation(config, policy.spec.model, self.rounding),
        }
        as_run = frozenset(cause for cause, own in switchable.items() if own.presence is Presence.REMOVED)
        rescoring = Rescoring(policy, samples, sampling, self.rounding, as_run)
        whole = await rescoring.without(as_run)

        parts = [_part("staleness", staleness := causes.staleness(config, age))]
        if staleness.presence is Presence.MEASURABLE:
            fresh = await self.recovery.replacing_failed_engines(
                resampled(self.workers.engines, samples, sampling, random)
            )
            rescoring = replace(rescoring, samples=fresh)
            left = await rescoring.without(as_run)
            spread = math.hypot(whole.standard_error or 0, left.standard_error or 0) or None
            parts = [_part("staleness", staleness, whole.mean - left.mean, spread, alone=whole.mean - left.mean)]

        measured, left = await _by_largest_gain(rescoring, switchable)
        parts += measured
        for cause, own in switchable.items():
            if own.presence is Presence.REMOVED:
                parts.append(_part(cause, own, alone=await rescoring.gain_alone(cause)))
            elif own.presence is Presence.UNMEASURABLE and left.mean <= NEGLIGIBLE:
                parts.append(_part(cause, causes.NOT_WORTH_MEASURING))
            elif own.presence is not Presence.MEASURABLE:
                parts.append(_part(cause, own))
        unmeasured = [part.cause for part in parts if part.error is None]
        rest = causes.rest(config, policy.spec.model, unmeasured, left.mean, self.limit)
        parts.append(_part("rest", rest, left.mean, left.standard_error))
        tokens = int(whole.tokens.sum())
        return Breakdown(step=step, responses=len(samples), tokens=tokens, error=whole.mean, parts=parts)


async def _by_largest_gain(rescoring: Rescoring, found: dict[Cause, Assessment]) -> tuple[list[MismatchPart], Errors]:
    """The measurable parts, and what they leave.

    Any cause flips some choices of experts and keys further on. In a fixed order, a replay would take the credit for
    those. So the cause whose removal gains most goes first.
    """
    waiting = [cause for cause, own in found.items() if own.presence is Presence.MEASURABLE]
    parts, removed = [], rescoring.removed_by_run
    left = await rescoring.without(removed)
    while waiting:
        gains = {cause: left - await rescoring.without(removed | {cause}) for cause in waiting}
        best, gain = max(gains.items(), key=lambda entry: entry[1].mean)
        parts.append(_part(best, found[best], gain.mean, gain.standard_error, await rescoring.gain_alone(best)))
        waiting.remove(best)
        removed |= {best}
        left = await rescoring.without(removed)
    return parts, left


def _chosen(batch: RolloutBatch, count: int, random: np.random.Generator) -> list[Sample]:
    trajectories = [t for group in batch.groups for t in group.trajectories if len(t.logprobs)]
    chosen = (trajectories[index] for index in sorted(random.permutation(len(trajectories))[:count]))
    return [
        Sample(t.prompt, t.response, t.loss_mask, {"sampler": t.logprobs}, t.replay, branches=t.branches)
        for t in chosen
    ]


def _part(
    cause: Cause, own: Assessment, error: float = 0, spread: float | None = None, alone: float | None = None
) -> MismatchPart:
    size = None if own.presence is Presence.UNMEASURABLE else error
    return MismatchPart(
        cause=cause, error=size, standard_error=spread, alone=alone, note=own.note, override=own.override
    )
