"""A check, such as `mean(data["train/loss"]) < 1`. Python's parser reads it, and it is never executed."""

import ast
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.suites.functions import FUNCTIONS, Data, NoValue
from nemo_rl.suites.metrics import Metrics

MAX_CHARACTERS = 2_000
MAX_DEPTH = 50

_ON_NUMBERS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_SYNTAX = (ast.Subscript, ast.Load, ast.keyword, ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, *_ON_NUMBERS)
_LOGIC = (ast.And, ast.Or, ast.Not, ast.In, ast.NotIn)


@dataclass(frozen=True)
class Outcome:
    expression: str
    passed: bool
    detail: str  # the values that were compared, or why there are none


def evaluate(expression: str, metrics: Metrics) -> Outcome:
    """A check fails for what the run lacks, and raises `UserError` for what no run could satisfy."""
    evaluation = _Evaluation(Data(metrics))
    try:
        passed = evaluation.truth(_parse(expression))
    except NoValue as error:
        return Outcome(expression, False, str(error))
    except (ArithmeticError, ValueError) as error:
        return Outcome(expression, False, f"it has no value: {error}")
    except TypeError as error:
        raise _refusal(expression, str(error)) from None
    return Outcome(expression, passed, ", ".join(f"{value:.6g}" for value in evaluation.compared))


def _refusal(expression: str, cause: str) -> UserError:
    return UserError(
        f"{expression[:200]}\n  This is not a check: {cause}.\n"
        f'  Compare numbers, as in mean(data["train/loss"]) < 1. The functions are {", ".join(FUNCTIONS)}.'
    )


def _parse(expression: str) -> ast.expr:
    if len(expression) > MAX_CHARACTERS:
        raise _refusal(expression, f"it has more than {MAX_CHARACTERS:,} characters")
    try:
        tree = ast.parse(expression.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise _refusal(expression, error.msg if isinstance(error, SyntaxError) else "it cannot be parsed") from None
    pending: list[tuple[ast.AST, int]] = [(tree, 1)]
    for node, depth in pending:
        if depth > MAX_DEPTH:
            raise _refusal(expression, f"it is nested more than {MAX_DEPTH} deep")
        match node:
            case ast.Call(ast.Name(name), arguments, keywords) if name in FUNCTIONS and all(k.arg for k in keywords):
                pending += [(child, depth + 1) for child in (*arguments, *keywords)]
            case ast.Name("data") | ast.Constant(int() | float() | str()):
                pass
            case _ if isinstance(node, _SYNTAX + _LOGIC):
                pending += [(child, depth + 1) for child in ast.iter_child_nodes(node)]
            case _:
                part = ast.get_source_segment(expression.strip(), node) or type(node).__name__
                raise _refusal(expression, f"`{part[:80]}` is not allowed")
    return tree


class _Evaluation:
    def __init__(self, data: Data) -> None:
        self._data = data
        self.compared: list[float] = []

    def truth(self, node: ast.expr) -> bool:
        """A bare number would nearly always pass, so it is not taken for true."""
        match node:
            case ast.BoolOp(op, operands):
                return (all if isinstance(op, ast.And) else any)(map(self.truth, operands))
            case ast.UnaryOp(ast.Not(), operand):
                return not self.truth(operand)
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [right]):
                return (self._value(left) in self._value(right)) == isinstance(op, ast.In)
            case ast.Compare(left, ops, others) if all(type(op) in _ON_NUMBERS for op in ops):
                nodes = [left, *others]
                values = list(map(self._number, nodes))
                self.compared += [v for v, side in zip(values, nodes, strict=True) if "data[" in ast.unparse(side)]
                return all(_ON_NUMBERS[type(op)](values[i], values[i + 1]) for i, op in enumerate(ops))
        raise TypeError(f"`{ast.unparse(node)}` is not a comparison")

    def _number(self, node: ast.expr) -> float:
        value = self._value(node)
        if not isinstance(value, int | float):
            raise TypeError(f"`{ast.unparse(node)}` is not a number")
        if not math.isfinite(value):
            raise NoValue(f"`{ast.unparse(node)}` is NaN or infinite")
        return value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name():
                return self._data
            case ast.Subscript(operand, key):
                if isinstance(mapping := self._value(operand), str | int | float):
                    raise TypeError(f"`{ast.unparse(operand)}` has no entries")
                return mapping[self._value(key)]
            case ast.Call(ast.Name(name), arguments, keywords):
                named = {str(keyword.arg): self._value(keyword.value) for keyword in keywords}
                return FUNCTIONS[name](*map(self._value, arguments), **named)
            case ast.UnaryOp(ast.UAdd() | ast.USub() as op, operand):
                return _ON_NUMBERS[type(op)](self._number(operand))
            case ast.BinOp(left, op, right):
                return _ON_NUMBERS[type(op)](self._number(left), self._number(right))
        return self.truth(node)
