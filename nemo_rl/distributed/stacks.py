"""Reporting each worker's call stack when a time limit passes."""

import asyncio
import re
import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from nemo_rl.distributed.actor import CallStack
from nemo_rl.distributed.workers import RemoteWorker

_STACKS_SHOWN = 6


async def report_stacks(workers: Sequence[RemoteWorker], file: Path) -> str:
    """Adds the stacks to `file`. The summary has the rarest stack first, as the rest are usually waiting for it."""
    names: dict[CallStack | None, list[str]] = {}
    for worker, found in zip(workers, await asyncio.gather(*(w.call_stack() for w in workers)), strict=True):
        names.setdefault(found, []).append(worker.name)
    ordered = sorted(names, key=lambda found: (found is not None, not (found and found.calls), len(names[found])))
    lines = {found: f"{abbreviated(names[found])}: {_described(found)}" for found in ordered}
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as out:
        out.write(f"== {time.ctime()}\n")
        out.writelines(f"{line}\n{''.join(found.stack if found else ())}\n" for found, line in lines.items())
    return "".join(f"\n  {line}" for line in [*[*lines.values()][:_STACKS_SHOWN], f"Their stacks are in {file}"])


def _described(found: CallStack | None) -> str:
    if found is None:
        return "silent, so dead, frozen, or stuck in native code"
    doing = f"in {' and '.join(found.calls)}" if found.calls else "starting" if found.stack else "idle"
    return f"{doing}, at {found.stack[-1].splitlines()[0].strip().removeprefix('File ')}" if found.stack else doing


def abbreviated(names: Sequence[str]) -> str:
    """Workers' names with their numbers in ranges, as in `policy rank 0-2,5`."""
    numbers: dict[str, list[int]] = {}
    for name in names:
        title, number = re.split(r"(?=\b\d+$)", name, maxsplit=1)
        numbers.setdefault(title, []).append(int(number))
    return ", ".join(title + _ranges(numbers[title]) for title in numbers)


def _ranges(numbers: list[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
