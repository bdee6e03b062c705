"""The mismatch guard compares the sampler's log-probabilities with the trainer's, at every step and every refit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import RunError
from nemo_rl.generation.engine import Probe
from nemo_rl.models.architecture import Architecture
from nemo_rl.records.branches import positions_of, runs_of
from nemo_rl.records.trajectory import Floats, Sample
from nemo_rl.refit.verification import refit_error

_WORST_SHOWN = 3
_LEAST_TAIL = 16
_NOT_EXACT = (
    "An operation differs between vLLM and the trainer here. See docs/exact.md, or turn off policy.generation.exact."
)


class Mismatch(RunError):
    """Raised before any weight has changed."""


@dataclass(frozen=True)
class Guard:
    """Stops the run when the mean absolute difference of the two sides' log-probabilities is over a limit."""

    step_limit: float
    probe_limit: float
    adapter_limit: float
    sparse_from: int | None  # the first position that sparse attention affects
    last_step: float = math.inf  # the last that is checked
    drift: float = 0  # what one step's updates may add, for tokens that were sampled before them
    exact: bool = False  # then the limits are 0

    @classmethod
    def of(cls, policy: PolicyConfig, model: Architecture) -> "Guard":
        config, precisions = policy.generation.guard, (policy.precision, policy.engine_precision)
        if policy.generation.exact:
            return cls(0, 0, config.max_adapter_error, None, exact=True)
        if policy.generation.rounds_to_fp8 or policy.megatron_cfg.fp8_cfg.enabled:
            step, probe = 0.3, 0.7
        elif "bfloat16" in precisions:  # two to three times the most that healthy runs show: docs/performance.md
            step, probe = (0.2, 0.2) if model.linear_attention else (0.1, 0.15)  # a state carries its rounding on
            probe = 0.3 if policy.megatron_cfg.peft.enabled and policy.megatron_cfg.peft.base_precision else probe
        else:  # rounding still flips the odd choice of expert or key, and one flip moves a token far
            step = probe = 0.05 if model.experts or model.indexer else 0.005
        sparse_from = model.indexer.top_k if model.indexer else None
        limits = config.max_logprob_error or step, config.max_probe_error or probe, config.max_adapter_error
        return cls(*limits, sparse_from, drift=config.max_drift_per_step)

    def at_age(self, age: int) -> "Guard":
        return replace(self, step_limit=self.step_limit + age * self.drift)

    def allows(self, step: int, mean_error: float) -> bool:
        return mean_error <= self.step_limit or step > self.last_step

    def check_step(self, step: int, samples: Sequence[Sample], trainer: Sequence[Floats]) -> None:
        sums = [np.abs(s.columns["sampler"] - scores).sum() for s, scores in zip(samples, trainer, strict=True)]
        if self.allows(step, float(np.sum(sums, dtype=np.float64)) / sum(map(len, trainer))):
            return
        sampled, trained = np.concatenate([sample.columns["sampler"] for sample in samples]), np.concatenate(trainer)
        errors = np.abs(sampled - trained)
        tokens = np.concatenate([sample.response[sample.loss_mask] for sample in samples])
        positions = np.concatenate([positions_of(runs_of(s))[len(s.prompt) :][s.loss_mask] for s in samples])
        if self.exact:
            raise Mismatch(f"At step {step} {_differing_bits(sampled, trained, positions)}\n  {_NOT_EXACT}")
        worst = "".join(
            f"\n  token {tokens[i]} at position {positions[i]}: sampler {sampled[i]:.4f}, trainer {trained[i]:.4f}"
            for i in np.argsort(errors)[::-1][:_WORST_SHOWN]
        )
        raise Mismatch(
            f"At step {step} the sampler and the trainer disagree: log-probabilities differ by {errors.mean():.4g} "
            f"on average over {len(errors)} tokens, and the limit is {self.step_limit:g}. The worst:{worst}"
        )

    def check_training_pass(self, step: int, mean_error: float) -> None:
        """For a pass with gradients, which gives only its mean error. `check_step` has accepted a pass without."""
        if self.exact and not self.allows(step, mean_error):
            raise Mismatch(
                f"At step {step} the pass that trains differs from the sampler by {mean_error:.4g} on average, "
                f"though a pass without gradients does not.\n  {_NOT_EXACT}"
            )

    def check_audit(self, version: int, engine: str, sampled: Sequence[Floats], trainer: Sequence[Floats]) -> float:
        error = float(np.abs(np.concatenate(sampled) - np.concatenate(trainer)).mean())
        if not error <= self.step_limit:
            raise refit_error(
                version,
                f"{engine} and the trainer disagree on tokens that it has just sampled, by {error:.4g} on average "
                f"(policy.generation.guard.max_logprob_error is {self.step_limit:g}).",
            )
        return error

    def check_probe(self, version: int, engine: str, probe: Probe, trainer: Floats) -> float:
        if probe.cached_tokens:
            cause = f"{engine} has a stale prefix cache: it served {probe.cached_tokens} tokens from the old weights."
            raise refit_error(version, cause)
        errors = np.abs(probe.logprobs - trainer)
        if self.exact and errors.any():
            where = _differing_bits(probe.logprobs, trainer, 1 + np.arange(len(trainer)))
            raise refit_error(version, f"On the probe sequence in {engine}, {where} {_NOT_EXACT}")
        parts = {"the probe sequence": errors}
        if self.sparse_from and len(errors) >= self.sparse_from + _LEAST_TAIL:
            parts["the probe's tokens beyond index_topk"] = errors[self.sparse_from :]
        for part, differences in parts.items():
            if not differences.mean() <= self.probe_limit:
                raise refit_error(
                    version,
                    f"{engine} and the trainer disagree on {part}, by {differences.mean():.4g} on average "
                    f"(policy.generation.guard.max_probe_error is {self.probe_limit:g}). Every tensor arrived intact, "
                    "so the engine loaded one wrongly, kept old weights, or computes another model.",
                )
        return float(errors.mean())


def _differing_bits(sampled: Floats, trained: Floats, positions: np.ndarray) -> str:
    differing = np.flatnonzero(sampled != trained)
    first = differing[positions[differing].argmin()]
    return (
        f"exact mode finds other log-probabilities in the sampler than in the trainer for {len(differing)} of "
        f"{len(sampled)} tokens, by up to {np.abs(sampled - trained).max():.3g}. The earliest is at position "
        f"{positions[first]}: sampler {sampled[first]:.9g}, trainer {trained[first]:.9g}."
    )
