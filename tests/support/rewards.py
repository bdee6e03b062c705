"""Rewards as users write them, sound and unsound."""

import asyncio
import itertools
import os
import time
from pathlib import Path


def everything(attempt, scale):
    seen = (attempt.messages[0]["content"], attempt.finish_reason, attempt.gold)
    return {
        "length": len(attempt.response) * scale,
        "level": attempt.row["level"],
        "seen": seen == ("q", "length", None),
    }


def unsound(attempt):
    match attempt.response:
        case "raise":
            raise KeyError("oops")
        case "hang":
            time.sleep(999)
        case "exit":
            os._exit(3)
    return {"nan": float("nan"), "none": None, "text": "1"}.get(attempt.response, 1)


async def unsound_async(attempt):
    if attempt.response == "hang":
        await asyncio.sleep(999)
    return unsound(attempt)


def second_time_lucky(attempt, marker):
    if not Path(marker).exists():
        Path(marker).touch()
        raise ConnectionError
    return 1


_running = []


async def concurrency(attempt):
    _running.append(attempt)
    await asyncio.sleep(0.05)
    count = len(_running)
    _running.pop()
    return count


def always_raises(attempt):
    raise ZeroDivisionError("no reward today")


def zero(attempt):
    return 0


_draws = itertools.count()


def lucky_draws(attempt):
    """With one worker and groups of 8, as many successes as the prompt says."""
    return next(_draws) % 8 < int(attempt.messages[0]["content"])
