"""A row's gold answer, as text."""

import operator
import re
from collections.abc import Sequence
from decimal import Decimal
from enum import IntEnum
from typing import Any

# What data sets and spreadsheets of any language put where there is no answer, and a list or an object of texts.
_NO_ANSWER = (
    r"(?i:proof|not ?found|nan|null|n/a|<na>|tbd|todo|\?+|-+"
    r"|#(?:nv|n/[abd]|#+|[\u00a1\u00bf]?[^\W\d][\w/.]*[!?]))|None|NaT|[\[{]\s*['\"].*|\[\]"
)
_SUFFIX = r"(?:[eE][-+]?\d+|\s?%)?"
_COMMA, _POINT = (re.compile(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}{_SUFFIX}") for mark in ",.")
_DECIMAL_COMMA = re.compile(rf"[-+]?(?:\d+|\d{{1,3}}(?:[.\s]\d{{3}})+),\d+{_SUFFIX}|[-+]?\d{{1,3}}(?:\.\d{{3}}){{2,}}")
_has_no_answer = re.compile(_NO_ANSWER, re.DOTALL).fullmatch
_final_line = re.compile(r"(?:^|\s)####(.*)\Z").search
_any_is_unusable = re.compile(rf"\0(?![\d\\])\s*+(?:{_NO_ANSWER})?\s*+\0", re.DOTALL).search


class GoldStatus(IntEnum):
    USABLE = 0
    EMPTY = 1
    NO_ANSWER = 2
    AMBIGUOUS = 3  # 1,000 where a comma may be the decimal mark
    DECIMAL_COMMA = 4  # this status and the next are usable too
    POINT_AND_THREE_DIGITS = 5  # 1.000, which is ambiguous beside golds with decimal commas


def as_text(value: Any) -> str:
    if isinstance(value, float | Decimal):
        return format(Decimal(str(value)), "f") if value == value else ""  # never 1e-05; NaN is a blank cell
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    return "" if value is None else str(value).strip()


def final_answer(solution: str) -> str:
    """A worked solution in GSM8K's style ends with a line `#### answer`."""
    return final[1].strip() if "####" in solution and (final := _final_line(solution)) else solution


def are_plain_golds(golds: Sequence[Any], decimal_commas: bool) -> bool:
    """Whether every gold is usable as it stands, whatever the reward. This is a fast path for a whole column."""
    if (types := set(map(type, golds))) <= {int, float}:
        return all(map(operator.eq, golds, golds))  # no NaN
    if types != {str}:
        return False
    text = "\0".join(["", *golds, ""])
    if "####" in text:
        text = "\0".join(["", *(final_answer(gold.strip()) for gold in golds), ""])
    return not (_any_is_unusable(text) or (decimal_commas and ("," in text or "." in text)))


def math_gold_status(gold: str, decimal_commas: bool) -> GoldStatus:
    if not gold:
        return GoldStatus.EMPTY
    if _has_no_answer(gold):
        return GoldStatus.NO_ANSWER
    if decimal_commas:
        if _COMMA.fullmatch(gold):
            return GoldStatus.AMBIGUOUS
        if _POINT.fullmatch(gold):
            return GoldStatus.POINT_AND_THREE_DIGITS
        if _DECIMAL_COMMA.fullmatch(gold):
            return GoldStatus.DECIMAL_COMMA
    return GoldStatus.USABLE


def with_a_decimal_point(gold: str) -> str:
    return re.sub(r"[.\s]", "", gold).replace(",", ".") if _DECIMAL_COMMA.fullmatch(gold) else gold
