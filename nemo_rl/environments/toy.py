"""Rewards for the small recipes, and examples of a user's own."""

import re
import zlib

from nemo_rl.environments.attempt import Attempt, Reply
from nemo_rl.environments.numbers import read_number
from nemo_rl.environments.units import without_unit

_NUMBER = re.compile(r"-?\d+(?:(?:,|\{,\}|\\,)\d{3}(?!\d))*(?:\.\d+)?")


def last_integer(attempt: Attempt) -> float:
    """1 if the last number of the final answer is the gold. `1,200` and `3.5` are each one number."""
    numbers = _NUMBER.findall(attempt.answer.replace("\u2212", "-"))
    found, gold = read_number(numbers[-1] if numbers else ""), read_number(without_unit(attempt.gold or ""))
    return float(bool(found and gold and found.equals(gold)))


def exact_answer(attempt: Attempt) -> dict[str, float]:
    """Half for starting with the gold, and half for ending right after it."""
    starts = attempt.gold is not None and attempt.answer.startswith(attempt.gold)
    is_correct = attempt.answer == attempt.gold and attempt.finish_reason == "stop"
    return {"starts": starts / 2, "correct": is_correct / 2}


def coin_flip(attempt: Attempt) -> float:
    """A synthetic reward, fixed by the text, for models that can solve nothing."""
    return float(zlib.crc32(attempt.response.encode()) % 2)


def ask_for_the_secret(attempt: Attempt) -> Reply:
    """A first response that starts with `?` calls a tool, which tells the gold. The second must repeat that."""
    if attempt.history:
        return Reply(reward=float(attempt.answer[:1] == attempt.gold))
    # A lucky guess earns nothing, or the model settles for guessing before it has learned to read the reply.
    return Reply([{"role": "tool", "content": attempt.gold}] if attempt.answer.startswith("?") else [], reward=0)
