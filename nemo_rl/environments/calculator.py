"""A calculator for the model to call, and a reward for using it."""

import ast
import operator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.toy import last_integer

MAX_CHARACTERS, MAX_BITS = 500, 4000
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> str:
    """Works out an arithmetic expression exactly.

    Args:
        expression: Numbers, parentheses and + - * / // % **, such as (12.5 + 7) * 3.
    """
    if len(expression) > MAX_CHARACTERS:
        raise ValueError(f"the expression has more than {MAX_CHARACTERS} characters.")
    try:
        value = _value(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):  # the last two from deep nesting
        raise ValueError("that is not an arithmetic expression.") from None
    except ZeroDivisionError:
        raise ValueError("division by zero.") from None
    return str(value.numerator) if value.denominator == 1 else f"{Decimal(value.numerator) / value.denominator:.12g}"


def stated_result(attempt: Attempt) -> float:
    """As `last_integer`, but a number in a `<tool_call>`, even a malformed one, is no answer."""
    return 0.0 if "tool_call>" in attempt.answer else last_integer(attempt)


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            return Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return Fraction(_OPERATORS[type(sign)](_value(operand)))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            first, second = _value(left), _value(right)
            is_power = isinstance(operation, ast.Pow)
            if is_power and second.denominator != 1:
                raise ValueError("an exponent must be a whole number.")
            if (_bits(first) * abs(second) if is_power else _bits(first) + _bits(second)) > MAX_BITS:
                raise ValueError("the result is too large.")
            return Fraction(_OPERATORS[type(operation)](first, second))
    raise SyntaxError


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())
