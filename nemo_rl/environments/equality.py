"""Whether an answer has the gold's value: exactly for two numbers, and through Math-Verify for all else."""

import logging
import re
import string
from typing import Any

from nemo_rl.environments import numbers
from nemo_rl.environments.numbers import SCALE, Number, may_be_eulers, read_number
from nemo_rl.environments.units import have_other_units, without_unit

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_VARIABLE = re.compile(r"\A\s*[a-zA-Z]\s*=")
_DECORATION = re.compile(r"\\[,;:! $%]|\\q?quad|\\left|\\right|[~$%]|\^\{?\\circ\}?")
_OPERATION = re.compile(r"[\d)}]\s*(?:[-+*\u00d7\u00f7\u2212]|\\times|\\cdot|\\div)\s*(?:[-\d(.{]|\\[dt]?frac)")
_QUOTIENT_OR_POWER = re.compile(r"[\d)]\s*[/^]\s*[{(]?-?\d|\\[dt]?frac|\\sqrt|\\binom|\d!(?!\s*[,\d])")
# Math-Verify ignores a base, reads a time as a ratio and a date as a difference, and multiplies a word's letters.
_COMPARED_AS_TEXT = [*map(re.compile, (r"\d+_\{?\d+\}?", r"\d\d?:\d\d", r"\d{4}-\d\d-\d\d", r"[a-zA-Z]{2,}"))]
_DIGITS = 1000  # a difference that is smaller than this many places counts as none

# Math-Verify warns that its time limits are off, but the worker pool has time limits.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed{}`, or None without one. A box that is cut off is empty."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()].strip()
    return ""


def has_value(text: str, gold: str, seconds: int | None = None) -> bool:
    """Whether the last box, or else the last expression, equals the gold. `seconds` needs the main thread."""
    from math_verify import verify

    text, gold = numbers.respell_symbols(text), _bare(numbers.respell_symbols(gold))
    answer, found = last_box(text), None
    if answer is None:
        text = numbers.respell_prose(_without_earlier_claims(text))
        found = _parse(text, seconds)
        answer = _with_its_scale(str(found[-1]), text) if found else ""
    if not (answer and gold) or have_other_units(answer, gold):
        return False
    number, expected = read_number(without_unit(_VARIABLE.sub("", answer))), read_number(without_unit(gold))
    if number and expected:
        is_undivided = number.decimal is None and expected.decimal is not None and number.value.denominator == 1
        return number.equals(expected) and not is_undivided
    if answer == gold:
        return True
    if any(form.fullmatch(answer) and form.fullmatch(gold) for form in _COMPARED_AS_TEXT):
        return _plain(answer) == _plain(gold)
    if expected and not may_be_eulers(gold) and _restates_the_question(answer, expected):
        return False
    answer, gold = _for_math_verify(answer), _for_math_verify(gold)
    found = found or _parse(rf"\boxed{{{answer}}}", seconds)
    limits = {"float_rounding": numbers.places_to_compare(f"{answer} {gold}"), "numeric_precision": _DIGITS}
    parsed_gold = _parse(rf"\boxed{{{gold}}}", seconds)
    return bool(_unless_malformed(verify, parsed_gold, found, **limits, timeout_seconds=seconds))


def _bare(gold: str) -> str:
    gold = gold.strip()
    gold = gold[1:-1].strip() if gold.startswith("$") and gold.endswith("$") else gold
    return gold if (inner := last_box(gold)) is None else inner


def _without_earlier_claims(text: str) -> str:
    """Math-Verify prefers what follows the word "answer", even if the last sentence takes that back."""
    last_digit = max(map(text.rfind, string.digits))
    start = max(text.rfind(end, 0, max(last_digit, 0)) for end in (". ", "? ", "! ", "\n")) + 1
    return re.sub("(?i)answer", "", text[:start]) + re.sub(r"(?i)answer(?=\w)", "", text[start:])


def _with_its_scale(expression: str, text: str) -> str:
    """Math-Verify's text of an expression ends before a percent sign."""
    scales = re.findall(rf"{re.escape(expression)}\$?({SCALE})?", text)
    return expression + (scales[-1] if scales else "")


def _plain(text: str) -> str:
    return re.sub(r"[{}]", "", text).lstrip("0").lower()


def _for_math_verify(text: str) -> str:
    number = None if may_be_eulers(text) else read_number(text)
    return number.latex if number else numbers.respell_latex(text)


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


def _restates_the_question(answer: str, gold: Number) -> bool:
    """Math-Verify evaluates `20 + 10` to 30, and a policy soon learns to echo the question."""
    result = answer.rpartition("=")[2]
    if read_number(without_unit(result)) and not re.search(r"/|frac", result):
        return False
    result = _DECORATION.sub("", result)
    return bool(_OPERATION.search(result) or (gold.value.denominator == 1 and _QUOTIENT_OR_POWER.search(result)))
