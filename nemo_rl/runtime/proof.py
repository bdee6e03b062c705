"""A refit's proof: the engines and the trainer must give the same log-probabilities with the new weights.

The engines answer beside their rollouts. The trainer is asked later, by the loop, but before its weights change.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import batched

from nemo_rl.distributed.supervisor import uninterrupted
from nemo_rl.generation.client import EngineClient
from nemo_rl.generation.engine import Engine, Probe
from nemo_rl.policy.group import Policy
from nemo_rl.records.sampling import Completion, Request, Sampling
from nemo_rl.records.trajectory import Floats, Sample, Tokens
from nemo_rl.runtime.guard import Guard
from nemo_rl.tracking.metrics import Metrics

_AUDITED_RESPONSES, _AUDITED_TOKENS = 16, 6  # short, since each token is a step of the engine


@dataclass
class Proof:
    version: int
    probe: Tokens
    audit_sampling: Sampling | None  # with it, each engine also samples a few fresh responses
    expected: Floats | None = None  # the trainer's log-probabilities of the probe
    metrics: Metrics = field(default_factory=dict)  # the refit's, as far as they are known
    answered: asyncio.Future[None] = field(init=False)  # done once every engine has answered or failed
    on_end: Callable[[], None] = lambda: None
    is_open: bool = True
    _probes: dict[str, Probe] = field(default_factory=dict)
    _fresh: dict[str, list[Completion]] = field(default_factory=dict)

    async def ask(self, engine: EngineClient) -> None:
        sampling = asyncio.gather(*map(engine.generate, self._fresh_requests()))
        probe, fresh = await asyncio.gather(engine.worker.call(Engine.probe, self.probe), sampling)
        self._probes[engine.worker.name], self._fresh[engine.worker.name] = probe, fresh

    async def judge(self, policy: Policy, guard: Guard) -> None:
        """Judges the engines that have answered. No response of another has been used."""
        if not (engines := sorted(self._probes)):
            return
        fresh = [completion for name in engines for completion in self._fresh[name]]
        expected, of_fresh = await uninterrupted(self._score(policy, fresh))
        errors = [guard.check_probe(self.version, name, self._probes[name], expected) for name in engines]
        measured = {"refit_probe_error": max(errors)}
        if self.audit_sampling:
            measured["fresh_logprob_error"] = max(
                guard.check_audit(self.version, name, [own.logprobs for own in self._fresh[name]], trainer)
                for name, trainer in zip(engines, batched(of_fresh, _AUDITED_RESPONSES), strict=True)
            )
        self.metrics |= measured

    def end(self) -> None:
        """Whether it has passed, failed or been cut short by the end of the run."""
        self.is_open = False
        self.answered.cancel()
        self.on_end()

    @property
    def _audited_prompt(self) -> Tokens:
        return self.probe[: -min(_AUDITED_TOKENS, len(self.probe) // 2)]

    def _fresh_requests(self) -> list[Request]:
        if not self.audit_sampling:
            return []
        prompt, first = self._audited_prompt, self.version * _AUDITED_RESPONSES
        length = len(self.probe) - len(prompt)
        request = Request(prompt, 0, length, self.audit_sampling, ignores_stops=True, is_urgent=True)
        return [replace(request, seed=seed) for seed in range(first, first + _AUDITED_RESPONSES)]

    async def _score(self, policy: Policy, fresh: list[Completion]) -> tuple[Floats, list[Floats]]:
        """One pass serves for both, unless the fresh tokens have another temperature, a cut or a replay."""
        prompt, unused = self._audited_prompt, policy.spec.config.measured_kinds
        samples = [replace(Sample.scoring(prompt, own.tokens), replay=own.replay.without(*unused)) for own in fresh]
        if self.audit_sampling == Sampling() and not samples[0].replay.kinds:
            expected, *of_fresh = await policy.forward([as_sample(self.probe), *samples], Sampling())
            return expected, of_fresh
        expected = await score_probe(policy, self.probe) if self.expected is None else self.expected
        return expected, await policy.forward(samples, self.audit_sampling) if self.audit_sampling else []


def as_sample(probe: Tokens) -> Sample:
    return Sample.scoring(probe[:1], probe[1:])


async def score_probe(policy: Policy, probe: Tokens) -> Floats:
    return (await policy.forward([as_sample(probe)], Sampling()))[0]
