"""The reward for reasoning-gym's tasks: each task's own scorer, which is never given an answer to run as code."""

import ast
import re
import sys
import warnings
from importlib.util import find_spec
from typing import Any

from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.equality import last_box

if find_spec("reasoning_gym"):  # imported now, outside a call's time limit. Without it, the data set is refused.
    from nemo_rl.data.gym_tasks import create_task

# These scorers pass the answer to `eval`, only to read a list.
READ_BY_EVAL = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
# These pass it to SymPy's `parse_expr`, which ends in `eval` too.
READ_BY_SYMPY = {"countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"}
_FUNCTION = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|cbrt|abs|Abs|Rational")
_ARITHMETIC = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, ast.UAdd, ast.USub)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)


def score_answer(attempt: Attempt) -> dict[str, float]:
    """The task's score, as `correct` if it is full and as `partial` if not, so that validation has an accuracy."""
    if not {"task", "task_options", "metadata"} <= attempt.row.keys():
        raise ValueError("the row is not from a data set whose dataset_name is ReasoningGym")
    answer = _answer_in(attempt)
    score = _score(answer, attempt.row) if answer else 0.0
    is_full = round(score, 9) >= 1
    return {"correct": score * is_full, "partial": score * (not is_full)}


def _answer_in(attempt: Attempt) -> str:
    _, opening, rest = attempt.answer.rpartition("</answer>")[0].rpartition("<answer>")
    if opening:
        return rest.strip()
    return (last_box(attempt.answer) or attempt.answer * (attempt.finish_reason == "stop")).strip()


def _score(answer: str, row: dict[str, Any]) -> float:
    name = row["task"]
    task = create_task(name, row["task_options"])
    entry = {"question": row["question"], "answer": row["answer"], "metadata": ast.literal_eval(row["metadata"])}
    if name in READ_BY_EVAL:
        vars(sys.modules[type(task).__module__])["eval"] = ast.literal_eval
    with warnings.catch_warnings(action="ignore"):  # about the model's text
        if (name in READ_BY_SYMPY and not _is_a_formula(answer)) or _is_a_loophole(name, answer, entry):
            return 0.0
        try:
            return float(task.score_answer(answer, entry))
        except Exception:  # some scorers raise on text that they cannot read, which is just a wrong answer
            task.score_answer(entry["answer"], entry)  # but one that raises on its gold too has failed
            return 0.0


def _is_a_loophole(name: str, answer: str, entry: dict[str, Any]) -> bool:
    """Whether the library may give full marks to this wrong answer."""
    if name == "game_of_life_halting":  # it compares the texts as truth values
        return bool(answer.lower() != entry["answer"].lower())
    if name == "puzzle24":  # it accepts any four numbers, so 6 + 6 + 6 + 6 solves every row
        return sorted(re.findall(r"\d+", answer)) != sorted(map(str, entry["metadata"]["numbers"]))
    return False


def _is_a_formula(text: str) -> bool:
    """Whether it has only numbers, variables, arithmetic and elementary functions."""
    try:
        return "#" not in text and all(map(_is_harmless, ast.walk(ast.parse(text, mode="eval"))))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two from deep nesting
        return False


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and bool(_FUNCTION.fullmatch(node.func.id))
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    return isinstance(node, _ARITHMETIC + _OPERATORS)
