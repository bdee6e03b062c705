"""What goes wrong in the process of a run. Each is a `prepare` for `one_process.run`."""

import json
import os
import sys
import zlib
from pathlib import Path

import nemo_rl
from nemo_rl.algorithms.checkpoints import Checkpointer
from nemo_rl.policy.group import Policy
from nemo_rl.rollout.batches import Batches

_PACKAGE, _TOOL = str(Path(nemo_rl.__file__).parent), 4


async def parity(attempt):
    """A reward that needs no process of its own."""
    return zlib.crc32(attempt.response.encode()) % 2


async def parity_unless_held_out(attempt):
    if attempt.gold == "held out" and os.environ.get("IS_MENDED") != "yes":
        raise KeyError("level")
    return await parity(attempt)


def mend():
    os.environ["IS_MENDED"] = "yes"


def _watch(step, on_call):
    """Calls `on_call` with the name of each function of the package that starts from that step to the next."""
    take, steps = Batches.next, [0]

    async def next_batch(self, own):
        steps.append(own)
        return await take(self, own)

    def started(code, _):
        if not code.co_filename.startswith(_PACKAGE):
            return sys.monitoring.DISABLE
        if steps[-1] == step:
            on_call(f"{code.co_filename.removeprefix(_PACKAGE)[1:]}:{code.co_qualname}")

    Batches.next = next_batch
    sys.monitoring.use_tool_id(_TOOL, "mishaps")
    sys.monitoring.register_callback(_TOOL, sys.monitoring.events.PY_START, started)
    sys.monitoring.set_events(_TOOL, sys.monitoring.events.PY_START)


def list_calls(step, path):
    file = Path(path).open("w", buffering=1)  # noqa: SIM115
    _watch(step, lambda name: file.write(name + "\n"))


def _at(step, function, number, action):
    calls = []

    def count(name):
        if name == function:
            calls.append(name)
            if len(calls) == number:
                action()

    _watch(step, count)


def signal_at(step, function, number):
    _at(step, function, 1, lambda: os.kill(os.getpid(), number))


def raise_at(step, function, number, kind, record):
    """At that call of the function. `record` gets the updates that had begun and ended when the loop stopped."""
    updates, update, rescue = {"begun": 0, "ended": 0}, Policy.step, Checkpointer.rescue

    async def counted(self, own):
        updates["begun"] += 1
        result = await update(self, own)
        updates["ended"] += 1
        return result

    async def recorded(self):
        Path(record).write_text(json.dumps(updates))
        await rescue(self)

    def fail():
        raise kind("a mishap")

    Policy.step, Checkpointer.rescue = counted, recorded
    _at(step, function, number, fail)
