"""Proving at start-up that the engines apply LoRA on each kind of target. A new adapter is 0, and proves nothing."""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from nemo_rl.errors import RunError
from nemo_rl.models.lora import Lora, kind_of
from nemo_rl.models.targets import INDEXER_MODULES, PEFT
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.records.trajectory import Floats, Sample, Tokens
from nemo_rl.runtime.worker_groups import WorkerGroups
from nemo_rl.tracking.phases import phase

logger = logging.getLogger(__name__)

_STRENGTHS = (0.1, 0.3, 1, 3, 10, 30)
_LEAST_EFFECT, _ABOVE_NOISE = 0.05, 8  # in log-probability, and as a multiple of the healthy disagreement
_HOT = Sampling(temperature=2)  # of a token that is all but certain, no adapter moves the log-probability

Answers = dict[str, tuple[Sample, Floats]]  # by engine


@dataclass(frozen=True)
class AdapterProbes:
    lora: Lora
    workers: WorkerGroups
    text: Tokens
    tolerated: float  # as a share of a probe's effect; an engine that ignores the adapter is off by all of it

    async def run(self, transfer: Callable[[], Awaitable[object]], noise: float) -> None:
        """`transfer` refits the engines, and gives them the devices."""
        await self.workers.give_to_policy()
        await self.workers.policy.set_probe("", 0)  # on no target, so that the reference has no adapter at all
        (base,), shares = await self.workers.policy.forward([self._prompt], Sampling(), reference=True), {}
        # An indexer changes nothing in so short a text. It is sent merged, so the refit's checksums cover it.
        kinds = sorted({kind_of(module) for module in self.lora.targets if not module.endswith(INDEXER_MODULES)})
        for number, kind in enumerate(kinds, start=1):
            with phase(f"checking LoRA target {number} of {len(kinds)}, {kind}"):
                await self._choose_strength(kind, base, max(_LEAST_EFFECT, _ABOVE_NOISE * noise))
                await transfer()
                on_prompt, sampled = await self._ask_engines()
                await self.workers.give_to_policy()
                shares[kind] = max(
                    await self._judge(kind, on_prompt, "on a prompt", Sampling(), noise),
                    await self._judge(kind, sampled, "as it samples", _HOT, noise),
                )
        await self.workers.policy.set_probe(None, 0)
        if weak := [kind for kind, share in shares.items() if share >= self.tolerated]:
            message = "The probes of %s are inconclusive: none stands out from the engines' usual error of %.2g."
            logger.warning(message, ", ".join(weak), noise)
        if proved := [share for share in shares.values() if share < self.tolerated]:
            message = "The engines apply adapters on %d of %d kinds of target, to within %.0f%% of a probe's effect."
            logger.info(message, len(proved), len(shares), 100 * max(proved))

    async def _choose_strength(self, kind: str, base: Floats, wanted: float) -> None:
        """If none has the effect that is wanted, the weakest that is near the best: more only adds noise."""
        effects = {}
        for strength in _STRENGTHS:
            await self.workers.policy.set_probe(kind, strength)
            (adapted,) = await self.workers.policy.forward([self._prompt], Sampling())
            effects[strength] = _distance(adapted, base)
            if effects[strength] >= wanted:
                return
        near_best = [strength for strength, effect in effects.items() if not effect < 0.7 * max(effects.values())]
        await self.workers.policy.set_probe(kind, near_best[0])

    @property
    def _prompt(self) -> Sample:
        return Sample.scoring(self.text[:1], self.text[1:])

    async def _ask_engines(self) -> tuple[Answers, Answers]:
        """An engine has other code for a prompt than for the tokens that it samples, and may drop either's adapter."""
        engines, start = self.workers.engines, self.text[: max(1, len(self.text) // 2)]
        on_prompt = {name: (self._prompt, probe.logprobs) for name, probe in (await engines.probe(self.text)).items()}
        request = Request(start, 0, len(self.text) - len(start), _HOT, ignores_stops=True)
        answers = (await engines.generate_on_each([request])).items()
        return on_prompt, {name: (Sample.scoring(start, c.tokens), c.logprobs) for name, (c,) in answers}

    async def _judge(self, kind: str, answers: Answers, when: str, sampling: Sampling, noise: float) -> float:
        """Where the probe is lost in noise, an engine fails only if it is much nearer the base than the adapter."""
        shares = []
        policy, samples = self.workers.policy, [sample for sample, _ in answers.values()]
        scores = await policy.forward(samples, sampling), await policy.forward(samples, sampling, reference=True)
        for (engine, (_, theirs)), adapted, base in zip(answers.items(), *scores, strict=True):
            effect, error = _distance(adapted, base), _distance(theirs, adapted)
            is_unclear = effect < _ABOVE_NOISE * noise and error < 1.5 * _distance(theirs, base)
            if not (error < self.tolerated * effect or is_unclear):
                raise RunError(
                    f"{engine}, {when}, does not apply the adapter of {kind}: a probe adapter moves the trainer's "
                    f"log-probabilities by {effect:.3g}, and the engine's differ from those by {error:.3g} "
                    f"(policy.generation.guard.max_adapter_error is {self.tolerated:g} of that).\n"
                    f"  Add {kind} to {PEFT}.merged_modules, to send it as a merged weight, or to exclude_modules."
                )
            shares.append(error / effect if effect else math.inf)
        return max(shares)


def _distance(ours: Floats, theirs: Floats) -> float:
    """The median, since rounding flips the experts of a few tokens, and those move far."""
    return float(np.median(np.abs(ours - theirs)))
