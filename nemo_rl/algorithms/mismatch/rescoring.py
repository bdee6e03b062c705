"""The policy's log-probabilities of some responses, with any of the mismatch's causes removed."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from nemo_rl.algorithms.mismatch.quantisation import EngineRounding
from nemo_rl.distributed.supervisor import uninterrupted
from nemo_rl.policy.group import Policy
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.records.replay import ReplayKind
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample
from nemo_rl.tracking.breakdown import Cause

_REPLAYS: dict[Cause, ReplayKind] = {"routing": "routed_experts", "indexer": "selections"}


@dataclass(frozen=True)
class Errors:
    """The absolute differences from the sampler's log-probabilities. Both arrays are [responses]."""

    sums: np.ndarray
    tokens: np.ndarray

    def __sub__(self, other: "Errors") -> "Errors":
        return Errors(self.sums - other.sums, self.tokens)

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.tokens.sum())

    @property
    def standard_error(self) -> float | None:
        """Of a ratio estimator, over responses, as the errors of a response's tokens are not independent."""
        if (count := len(self.sums)) < 2:
            return None
        return math.sqrt(count * (self.sums - self.mean * self.tokens).var(ddof=1)) / int(self.tokens.sum())


@dataclass(frozen=True)
class Rescoring:
    policy: Policy
    samples: list[Sample]  # with the sampler's log-probabilities, and all of its choices that were recorded
    sampling: Sampling
    rounding: EngineRounding
    removed_by_run: frozenset[Cause]
    _known: dict[frozenset[Cause], Errors] = field(default_factory=dict, init=False)

    async def without(self, causes: frozenset[Cause]) -> Errors:
        if causes not in self._known:
            self._known[causes] = await uninterrupted(self._score(causes))
        return self._known[causes]

    async def gain_alone(self, cause: Cause) -> float:
        """What removing this cause takes off the error, with the others as the run has them."""
        as_run = self.removed_by_run
        return (await self.without(as_run - {cause}) - await self.without(as_run | {cause})).mean

    async def _score(self, removed: frozenset[Cause]) -> Errors:
        unreplayed = [kind for cause, kind in _REPLAYS.items() if cause not in removed]
        samples = [replace(sample, replay=sample.replay.without(*unreplayed)) for sample in self.samples]
        if "quantisation" in removed ^ self.removed_by_run:
            how = self.sampling, "quantisation" in removed, self.rounding.powers_of_two, self.rounding.activations
            result = await self.policy.run_pass(self.policy.spec, samples, False, PolicyWorker.forward_rounding, *how)
            logprobs = [result.logprobs[index] for index in range(len(samples))]
        else:
            logprobs = await self.policy.forward(samples, self.sampling)
        errors = [np.abs(sample.columns["sampler"] - own) for sample, own in zip(samples, logprobs, strict=True)]
        sums = np.array([own.sum(dtype=np.float64) for own in errors])
        if not np.isfinite(sums).all():
            raise FloatingPointError
        return Errors(sums, np.array(list(map(len, errors))))
