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
_UNIT = r"(?:[eE][-+]?\d+|\s?%)?"
_COMMA, _POINT = (re.compile(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}{_UNIT}") for mark in ",.")
_DECIMAL_COMMA = re.compile(rf"[-+]?(?:\d+|\d{{1,3}}(?:[.\s]\d{{3}})+),\d+{_UNIT}|[-+]?\d{{1,3}}(?:\.\d{{3}}){{2,}}")
_has_no_answer, _final_line = re.compile(_NO_ANSWER, re.DOTALL).fullmatch, re.compile(r"(?:^|\s)####(.*)\Z").search
_any_is_unusable = re.compile(rf"\0(?![\d\\])\s*+(?:{_NO_ANSWER})?\s*+\0", re.DOTALL).search


class Kind(IntEnum):
    USABLE = 0
    EMPTY = 1
    NO_ANSWER = 2
    AMBIGUOUS = 3  # 1,000 where a comma may be the decimal mark
    DECIMAL_COMMA = 4  # from here on they are usable too
    POINT_AND_THREE_DIGITS = 5  # 1.000, which is ambiguous beside golds with decimal commas


def as_solution(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float | Decimal):
        return format(Decimal(str(value)), "f") if value == value else ""  # never 1e-05; NaN is a blank cell
    return (
        ""
        if value is None
        else (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()
    )


def final_answer(solution: str) -> str:
    """A worked solution in GSM8K's style ends with a line `#### answer`."""
    return final[1].strip() if "####" in solution and (final := _final_line(solution)) else solution


def are_plain_golds(golds: Sequence[Any], decimal_commas: bool) -> bool:
    """Each is usable, whatever the reward."""
    if (types := set(map(type, golds))) <= {int, float}:
        return all(map(operator.eq, golds, golds))  # no NaN
    if types != {str}:
        return False
    text = "\0".join(["", *golds, ""])
    if "####" in text:
        text = "\0".join(["", *(final_answer(gold.strip()) for gold in golds), ""])
    return not (_any_is_unusable(text) or (decimal_commas and ("," in text or "." in text)))


def kind_for_math(gold: str, decimal_commas: bool) -> Kind:
    if not gold:
        return Kind.EMPTY
    if _has_no_answer(gold):
        return Kind.NO_ANSWER
    if decimal_commas:
        if _COMMA.fullmatch(gold):
            return Kind.AMBIGUOUS
        if _POINT.fullmatch(gold):
            return Kind.POINT_AND_THREE_DIGITS
        if _DECIMAL_COMMA.fullmatch(gold):
            return Kind.DECIMAL_COMMA
    return Kind.USABLE


def with_a_decimal_point(gold: str) -> str:
    return re.sub(r"[.\s]", "", gold).replace(",", ".") if _DECIMAL_COMMA.fullmatch(gold) else gold
