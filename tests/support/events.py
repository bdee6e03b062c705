"""The order of events in a run with `cluster.in_process`."""

import asyncio
from pathlib import Path

from nemo_rl.distributed.in_process import LocalWorker
from nemo_rl.generation.embedded.engine import EmbeddedEngine
from nemo_rl.policy import group
from nemo_rl.tracking.tracker import Tracker

EVENTS = []


def record(path, slow_updates=0):
    """A `prepare` for `one_process.run`. Each line is a call that starts, a packing or a logged step.

    Each optimizer step before step `slow_updates` lasts until the next step's batch has been packed.
    """
    file, call, log = Path(path).open("w", buffering=1), LocalWorker.call_within, Tracker.log  # noqa: SIM115

    def note(event):
        EVENTS.append(event)
        file.write(event + "\n")

    async def noted_call(self, timeout, method, *arguments):
        note(f"{self.name.split()[0]}.{method.__name__}")
        if slow_updates and method.__name__ == "step":
            await _until("pack", min(EVENTS.count("policy.step") + 1, slow_updates))
        return await call(self, timeout, method, *arguments)

    def noted_log(self, step, metrics):
        note(f"log.{step}")
        log(self, step, metrics)

    def noted_pack(spec, samples, training):
        note("pack" if training else "pack.scoring")
        return pack(spec, samples, training)

    pack = group._packed
    LocalWorker.call_within, Tracker.log, group._packed = noted_call, noted_log, noted_pack


async def _until(event, count):
    async with asyncio.timeout(60):
        while EVENTS.count(event) < count:
            await asyncio.sleep(0.001)


class WaitsForTheTrainer(EmbeddedEngine):
    """It finishes refits 1 and 2 only once the policy has begun the next step's pass."""

    async def finish_refit(self, version):
        await _until("policy.forward_backward", (version + 1) * (version in (1, 2)))
        return await super().finish_refit(version)


class WaitsForRollouts(EmbeddedEngine):
    """It scores the probes of refits 1 and 2 only once it has been given the next step's requests."""

    async def probe(self, tokens):
        await _until("engine.submit", (EVENTS.count("engine.submit") + 1) * (self._version in (1, 2)))
        return await super().probe(tokens)
