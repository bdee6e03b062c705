"""Creating reasoning-gym's tasks from a recipe's options. As a program, it generates rows for `gym.py`."""

import json
import os
import random
import signal
import sys
from contextlib import redirect_stdout
from functools import lru_cache
from pathlib import Path
from types import GenericAlias
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import TypeAdapter, ValidationError
from reasoning_gym.dataset import ProceduralDataset
from reasoning_gym.factory import DATASETS, create_dataset

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.errors import closest, did_you_mean

TASKS = sorted(set(DATASETS) - {"composite"})
_SET_BY_THE_DATA_SET = ("seed", "size")
_MISDECLARED_FLOATS = ("diff_lb", "diff_ub")


@lru_cache(maxsize=256)
def create_task(name: str, options: str, seed: int = 0, size: int = 1) -> ProceduralDataset:
    """`options` is JSON. The keys in an error are those of the data set's section."""
    if name == "composite":
        raise refuse("task", "A mix is not a task here.", "List its tasks as data sets, each with a weight.")
    if name not in TASKS:
        remedy = did_you_mean(closest(name, TASKS), f"Use one of: {', '.join(TASKS)}.")
        raise refuse("task", "reasoning-gym has no such task.", remedy)
    typed = {option: _typed(name, option, value) for option, value in json.loads(options).items()}
    return create_dataset(name, seed=seed, size=size, **typed)


def _typed(name: str, option: str, value: Any) -> Any:
    """The library checks no types, and some options are tuples or enums, which YAML lacks."""
    key = f"task_options.{option}"
    types = get_type_hints(DATASETS[name][1])
    if option in _SET_BY_THE_DATA_SET:
        raise refuse(key, "It is a key of the data set.", "Move it beside task.")
    if option not in types:
        known = [other for other in types if other not in _SET_BY_THE_DATA_SET]
        remedy = did_you_mean(closest(option, known), f"Its options are: {', '.join(known) or 'none'}.")
        raise refuse(key, f"{name} has no such option.", remedy)
    declared = float if option in _MISDECLARED_FLOATS else types[option]
    if get_origin(declared) is tuple and len(items := get_args(declared)) == 1:  # the library means any length
        declared = GenericAlias(tuple, (*items, ...))
    try:
        return TypeAdapter(declared).validate_python(value)
    except ValidationError as error:
        raise refuse(key, f"{error.errors()[0]['msg']}.", "Correct it.") from None


def _rows(name: str, options: dict[str, Any], seed: int, size: int, start: int, stop: int, seconds: int) -> list[Any]:
    rows = []
    written = json.dumps(options, sort_keys=True)
    for index in range(start, stop):
        signal.alarm(seconds)  # ends this process, whatever the task catches
        random.seed(seed + index)  # some tasks draw from the global generators
        np.random.seed((seed + index) % 2**32)
        entry = create_task(name, written, seed, size)[index]
        with np.printoptions(legacy="1.25"):  # NumPy's numbers are then written like Python's
            metadata = repr(entry["metadata"])  # JSON would lose the tuples and integer keys that scorers compare
        row = {"question": entry["question"], "answer": entry["answer"], "metadata": metadata}
        rows.append(row | {"task": name, "task_options": written})
    return rows


def _answer(request: dict[str, Any]) -> Any:
    try:
        return _rows(**request)
    except RecipeError as error:
        (problem,) = error.problems
        return {"key": problem.key, "cause": problem.cause, "remedy": problem.remedy}
    except Exception as error:  # the library asserts, or fails in any way, on options that do not go together
        cause = f"{request['name']} cannot be generated: {str(error).rstrip('.') or type(error).__name__}."
        return {"key": "task_options", "cause": cause, "remedy": "Change its options."}
    finally:
        signal.alarm(0)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends quietly if the driver has gone
    for line in sys.stdin:
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):  # some tasks print
            answer = _answer(json.loads(line))
        print(json.dumps(answer), flush=True)
