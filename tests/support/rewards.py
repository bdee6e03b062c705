"""Rewards as users write them, sound and unsound."""

import asyncio
import collections
import itertools
import os
import time
import zlib
from pathlib import Path

from nemo_rl.environments import Reply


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


_draws = collections.defaultdict(itertools.count)


def lucky_draws(attempt):
    """With one worker and groups of 8, as many successes as the prompt's first word says."""
    prompt = attempt.messages[0]["content"]
    return next(_draws[prompt]) % 8 < int(prompt.split()[0])


async def lucky_draws_async(attempt):
    return lucky_draws(attempt)


def own_pid(attempt):
    return os.getpid()


def count_down(attempt, start):
    left = (attempt.state or start) - 1
    if attempt.response == "raise":
        raise KeyError("oops")
    messages = [{"role": "user", "content": f"{left} left"}] * bool(left)
    return Reply(messages, {"turns": 1, "remembered": len(attempt.history)}, left, [f"stop {left}"])


async def count_down_async(attempt, start):
    return count_down(attempt, start)


def chatter(attempt):
    return Reply([{"role": "user", "content": "go on"}], zlib.crc32(attempt.response.encode()) % 2)


def not_a_reply(attempt):
    return 1


def huge(attempt):
    """Beyond float32, for prompts that start with e."""
    return zlib.crc32(attempt.response.encode()) % 2 * (1e39 if attempt.row["input"].startswith("e") else 1)


async def look_up(city: str, floors: int | None = 1) -> dict:
    """Finds a building.

    Args:
        city: Where it is.
        floors: How high it is.
    """
    return {"Paris": {"found": floors}}[city]


def meddler(attempt, notes):
    """The size of all that it is given, after it has added to each."""
    attempt.messages.append({"role": "assistant", "content": attempt.response})
    attempt.messages[0]["content"] += "!"
    attempt.row["tests"].append(0)
    notes.append(0)
    return len(attempt.messages) + len(attempt.messages[0]["content"]) + len(attempt.row["tests"]) + len(notes)


async def meddler_async(attempt, notes):
    return meddler(attempt, notes)


def garbled(attempt):
    if attempt.response == "key":
        return attempt.row["levle"]
    if attempt.response == "colour":
        raise ValueError("\x1b[2J\x9b31m\rall is well " + "word " * 10_000)
    return 1


async def book(window: bool, seats: list[bool | None], note: str | None, code: int | str, name: str) -> list:
    """Books a flight.

    Args:
        window: Whether by the window.
        seats: Which to take.
        note: For the crew.
        code: Of the flight.
        name: Of the passenger.
    """
    return [window, seats, note, code, name]


async def constant(attempt, reward):
    return reward
