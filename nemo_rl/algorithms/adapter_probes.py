"""Proving at start-up that the engines apply an adapter on each kind of target. A new adapter is 0, and would not."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from nemo_rl.algorithms.sharing import DeviceSharing
from nemo_rl.errors import RunError
from nemo_rl.models.lora import Lora, kind_of
from nemo_rl.models.targets import PEFT
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.records.trajectory import Floats, Sample, Tokens

logger = logging.getLogger(__name__)

_STRENGTHS = (0.1, 0.3, 1, 3, 10, 30)
_LEAST_EFFECT, _ABOVE_NOISE = 0.05, 8  # in mean log-probability, and as a multiple of the healthy disagreement
_TOLERATED = 0.5  # of the effect; an engine that ignores the adapter is off by all of it


@dataclass(frozen=True)
class AdapterProbes:
    lora: Lora
    sharing: DeviceSharing
    text: Tokens

    async def run(self, hand_over: Callable[[], Awaitable[object]], noise: float) -> None:
        """`hand_over` refits the engines, and gives them the devices."""
        await self.sharing.give_to_policy()
        shares = {}
        for kind in sorted(set(map(kind_of, self.lora.targets))):
            await self._choose_strength(kind, max(_LEAST_EFFECT, _ABOVE_NOISE * noise))
            await hand_over()
            answers = await self._ask_engines()
            await self.sharing.give_to_policy()
            shares[kind] = await self._judge(kind, answers)
        await self.sharing.policy.set_probe(None, 0)
        logger.info(
            "The engines apply adapters on all %d kinds of target, to within %.1f%% of a probe's effect.",
            len(shares),
            100 * max(shares.values()),
        )

    async def _choose_strength(self, kind: str, wanted: float) -> None:
        for strength in _STRENGTHS:
            await self.sharing.policy.set_probe(kind, strength)
            (adapted,), (base,) = await self._with_and_without([Sample.scoring(self.text[:1], self.text[1:])])
            if np.abs(adapted - base).mean() >= wanted:
                return

    async def _ask_engines(self) -> dict[str, tuple[Sample, Floats]]:
        """An engine has other code for a prompt than for the tokens that it samples, and may drop either's adapter."""
        engines, start = self.sharing.engines, self.text[: max(1, len(self.text) // 2)]
        request = Request(start, (0,), len(self.text) - len(start), Sampling(), ignores_stops=True)
        answers = {
            f"{name}, on a prompt,": (Sample.scoring(self.text[:1], self.text[1:]), probe.logprobs)
            for name, probe in (await engines.probe(self.text)).items()
        }
        sampled = await engines.generate([request] * len(engines.workers))
        for worker, (own,) in zip(engines.workers, sampled, strict=True):
            answers[f"{worker.name}, as it samples,"] = Sample.scoring(start, own.tokens), own.logprobs
        return answers

    async def _judge(self, kind: str, answers: dict[str, tuple[Sample, Floats]]) -> float:
        shares = []
        scores = await self._with_and_without([sample for sample, _ in answers.values()])
        for (who, (_, theirs)), adapted, base in zip(answers.items(), *scores, strict=True):
            effect, error = float(np.abs(adapted - base).mean()), float(np.abs(theirs - adapted).mean())
            if not error < _TOLERATED * effect:
                raise RunError(
                    f"{who} does not apply the adapter of {kind}: a probe adapter moves the trainer's "
                    f"log-probabilities by {effect:.3g}, and the engine's differ from those by {error:.3g}.\n"
                    f"  Add {kind} to {PEFT}.merged_modules, to send it as a merged weight, or to exclude_modules."
                )
            shares.append(error / effect)
        return max(shares)

    async def _with_and_without(self, samples: list[Sample]) -> tuple[list[Floats], list[Floats]]:
        policy = self.sharing.policy
        return await policy.forward(samples, Sampling()), await policy.forward(samples, Sampling(), reference=True)
