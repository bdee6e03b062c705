"""Grading math answers, through Math-Verify."""

import logging
import re
import threading
from typing import Any

from nemo_rl.environments.attempt import Attempt

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_ANSWER_LINE = re.compile(r"answer\**\s*:(.*)", re.IGNORECASE)
_NUMBER = r"-?(?:\d[\d,]*\.?\d*|\.\d+)"
_INTEGER = re.compile(r"-?\d[\d,]*(?:\.0*)?")
_PLAIN_NUMBER = re.compile(rf"{_NUMBER}(?:/\d+)?|-?\\[dt]?frac\{{\d+\}}\{{\d+\}}")
_DECORATION = re.compile(r"\\[,;:! $%]|\\q?quad|\\left|\\right|[~$%]|\^\{?\\circ\}?")
_OPERATION = re.compile(r"[\d)}]\s*(?:[-+*\u00d7\u00f7\u2212]|\\times|\\cdot|\\div)\s*(?:[-\d(.{]|\\[dt]?frac)")
_QUOTIENT_OR_POWER = re.compile(r"[\d)]\s*[/^]\s*[{(]?-?\d|\\[dt]?frac|\\sqrt|\\binom|\d!(?!\s*[,\d])")

# It warns that its own time limits are off; ours are the worker pool's.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def grade(response: str, gold: str) -> float:
    """1.0 if the response's final answer equals `gold`, else 0.0.

    The answer is the last `\\boxed{}`, or without one, the last expression. On the main thread a check that takes over
    5 seconds raises `TimeoutError`. Other threads cannot be interrupted, so there it has no limit.
    """
    from math_verify.errors import TimeoutException

    try:
        return _compare(_last_box(response), gold, 5 if threading.current_thread() is threading.main_thread() else None)
    except TimeoutException:
        raise TimeoutError(f"Comparing a response with {gold!r} took over 5 seconds") from None


def hf_math_verify(attempt: Attempt) -> float:
    return _compare(_last_box(attempt.response), attempt.gold)


def dapo_math_verify(attempt: Attempt) -> float:
    """DAPO's prompts ask for a last line `Answer: ...`."""
    answers = _ANSWER_LINE.findall(attempt.response)
    answer = answers[-1].strip().strip("*").strip().removesuffix(".").strip("*$ ") if answers else ""
    return _compare(_last_box(answer) if _BOX.search(answer) else _boxed(answer), attempt.gold)


def _boxed(text: str) -> str:
    return rf"\boxed{{{text}}}" if text.strip() else ""


def _last_box(response: str) -> str:
    """Given several boxes, Math-Verify would grade the set of them. A box that is cut off is no answer."""
    boxes = list(_BOX.finditer(response))
    if not boxes:
        return response
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", response[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return _boxed(response[start : start + brace.start()])
    return ""


def _compare(answer: str, gold: str | None, seconds: int | None = None) -> float:
    from math_verify import verify

    gold = "" if gold is None else str(gold).strip()
    gold = gold[1:-1] if gold.startswith("$") and gold.endswith("$") else gold
    if not (gold and answer):
        return 0.0
    if answer == _boxed(gold):
        return 1.0
    found = _parse(answer, seconds)
    if not found or _restates_the_question(str(found[-1]), gold):
        return 0.0
    expected = _parse(_last_box(gold) if _BOX.search(gold) else _boxed(gold), seconds)
    return float(_unless_malformed(verify, expected, found, timeout_seconds=seconds))


def _parse(text: str, seconds: int | None) -> Any:
    from math_verify import parse

    return _unless_malformed(parse, text, parsing_timeout=seconds) or []


def _unless_malformed(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Nonsense that sympy chokes on is a wrong answer. A time-out is not an `Exception`, and passes through."""
    try:
        return function(*args, **kwargs, raise_on_error=True)
    except (MemoryError, ImportError):
        raise
    except Exception:
        return False


def _restates_the_question(answer: str, gold: str) -> bool:
    """Math-Verify evaluates `20 + 10` to 30, and a policy soon learns to echo the question."""
    result, gold = (_DECORATION.sub("", text) for text in (answer.rpartition("=")[2], gold))
    if _INTEGER.fullmatch(gold) and _QUOTIENT_OR_POWER.search(result):
        return True
    return bool(_PLAIN_NUMBER.fullmatch(gold) and _OPERATION.search(result))
