"""Who was where, when a time limit passed."""

import asyncio
import re
import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from nemo_rl.distributed.actor import CallStack
from nemo_rl.distributed.workers import RemoteWorker

_PLACES_SHOWN = 6


async def report_stacks(workers: Sequence[RemoteWorker], file: Path) -> str:
    """Adds the stacks to `file`. The summary has the rarest place first, as the rest are usually waiting for it."""
    places: dict[CallStack | None, list[str]] = {}
    for worker, place in zip(workers, await asyncio.gather(*(own.call_stack() for own in workers)), strict=True):
        places.setdefault(place, []).append(worker.name)
    ordered = sorted(places, key=lambda place: (place is not None, not (place and place.calls), len(places[place])))
    lines = {place: f"{in_short(places[place])}: {_described(place)}" for place in ordered}
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as out:
        out.write(f"== {time.ctime()}\n")
        out.writelines(f"{line}\n{''.join(place.stack if place else ())}\n" for place, line in lines.items())
    return "".join(f"\n  {line}" for line in [*[*lines.values()][:_PLACES_SHOWN], f"Their stacks are in {file}"])


def _described(place: CallStack | None) -> str:
    if place is None:
        return "silent, so dead, frozen, or stuck in native code"
    doing = f"in {' and '.join(place.calls)}" if place.calls else "starting" if place.stack else "idle"
    return f"{doing}, at {place.stack[-1].splitlines()[0].strip().removeprefix('File ')}" if place.stack else doing


def in_short(names: Sequence[str]) -> str:
    """As in `policy rank 0-2,5`."""
    numbers: dict[str, list[int]] = {}
    for name in names:
        title, number = re.split(r"(?=\b\d+$)", name, maxsplit=1)
        numbers.setdefault(title, []).append(int(number))
    return ", ".join(title + _ranges(own) for title, own in numbers.items())


def _ranges(numbers: list[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
