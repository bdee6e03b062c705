"""Rewards for the small recipes, and examples of a user's own."""

import re
import zlib

from nemo_rl.environments.attempt import Attempt, Reply


def last_integer(attempt: Attempt) -> float:
    """1 if the last integer of the response is the gold."""
    return float(re.findall(r"-?\d+", attempt.response)[-1:] == [attempt.gold])


def exact_answer(attempt: Attempt) -> dict[str, float]:
    """Half for starting with the gold, and half for ending right after it."""
    starts = attempt.gold is not None and attempt.response.startswith(attempt.gold)
    ends = attempt.response == attempt.gold and attempt.finish_reason == "stop"
    return {"starts": starts / 2, "ends": ends / 2}


def coin_flip(attempt: Attempt) -> float:
    """A synthetic reward, fixed by the text, for models that can solve nothing."""
    return float(zlib.crc32(attempt.response.encode()) % 2)


def ask_for_the_secret(attempt: Attempt) -> Reply:
    """A first response that starts with `?` calls a tool, which tells the gold. The second must repeat that."""
    if attempt.history:
        return Reply(reward=float(attempt.response[:1] == attempt.gold))
    # A lucky guess earns nothing, or the model settles for guessing before it has learned to read the reply.
    return Reply([{"role": "tool", "content": attempt.gold}] if attempt.response.startswith("?") else [], reward=0)
