"""Finding overrides that fix an error, by trying them: one counts if that error goes and no other comes.

Each fix leaves fewer errors, so no series of them leads back to an earlier one. What only reading the data would show
is not tried, so no fix changes how the data is read or rewarded, beyond correcting a spelling.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from nemo_rl.checking.diagnosis import Diagnosis, Subject
from nemo_rl.config.overrides import PLACE, as_overrides
from nemo_rl.config.problems import Change, Problem, is_within
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.distillation import TEACHERS
from nemo_rl.config.schema.keys import schema_keys, types_of
from nemo_rl.config.schema.section import Refused, mark_of, section_in
from nemo_rl.config.tree import walk
from nemo_rl.planning.plan import plan_problems

MAX_ERRORS, MAX_TRIES = 30, 8
# What is trained, on what and into which folder, only the user knows: a default would be no fix.
_THE_TASK = (
    "policy.model_name", "policy.tokenizer.name", "dataset_name", "data_path", "prompt_file", "env_name", "reward",
    "data.train", TEACHERS, "_dir", "step", "restore_from", "resume_from", "chat_template", "model_family",
    "function", "command",
)  # fmt: skip


def with_fixes(subject: Subject, diagnosis: Diagnosis) -> Diagnosis:
    fixed = [replace(error, verified=_fix(subject, diagnosis, error)) for error in diagnosis.errors[:MAX_ERRORS]]
    return replace(diagnosis, errors=fixed + diagnosis.errors[MAX_ERRORS:])


def fix_for_all(subject: Subject, diagnosis: Diagnosis) -> tuple[str, ...]:
    """Overrides with which the recipe has no error, if the verified fixes lead there."""
    overrides: tuple[str, ...] = ()
    for _ in range(3):  # a fix may uncover an error, or two may set the same key
        if not all(error.verified for error in diagnosis.errors):
            break
        wanted = [*overrides, *(override for error in diagnosis.errors for override in error.verified)]
        overrides = tuple({override.partition("=")[0]: override for override in wanted}.values())  # one for each key
        fixed = replace(subject, overrides=[*subject.overrides, *overrides])
        if not (diagnosis := fixed.diagnose()).errors:
            return overrides
        diagnosis = with_fixes(fixed, diagnosis)
    return ()


def _fix(subject: Subject, diagnosis: Diagnosis, error: Problem) -> tuple[str, ...]:
    others = Counter(problem.key for problem in diagnosis.errors if problem != error)
    for change in islice(_candidates(subject, error, diagnosis), MAX_TRIES):
        overrides = as_overrides(change)
        left = subject.diagnose(*overrides).errors
        if error not in left and Counter(problem.key for problem in left) <= others:
            return overrides
    return ()


def _candidates(subject: Subject, error: Problem, diagnosis: Diagnosis) -> Iterator[Change]:
    """An honoured key is never just removed: the fix shows the value that would be trained with."""
    yield from error.fixes
    recipe = diagnosis.recipe
    if recipe is None or error.key.endswith(_THE_TASK) or error.key.rpartition(".")[0] in ("env", TEACHERS):
        return
    if error.key.startswith("env.") and ".options." in error.key:  # the user's function may need it
        return
    for key in (error.key, *error.involves):
        if key.startswith(("data.", "env.")) and types_of(key) not in ([], [Any]):
            continue
        field, origin = schema_keys().get(key), diagnosis.origins.get(key)
        was_typed = origin is not None and origin.place == PLACE
        if field is None or mark_of(field, Refused) is not None or is_within(key, "data"):
            is_leaf = not (key.rpartition(".")[2].isdigit() or key == "data" or key.endswith(_THE_TASK))
            yield from [{key: ...}] if origin and is_leaf and key == error.key else ()
        elif section_in(field.annotation) or key.endswith(_THE_TASK) or (was_typed and key != error.key):
            continue
        elif key.endswith("parallel_size") and not recipe.is_invalid(key):
            yield from islice(_valid_sizes(key, recipe.config.at(key), error, diagnosis), 2)
        elif isinstance(value := _value(recipe.config, key), bool) and not recipe.is_invalid(key):
            yield {key: not value}
        elif origin and not key.startswith("cluster.num"):
            # What the files say, or else the default.
            before = replace(subject, overrides=()).diagnose() if was_typed else subject.diagnose(f"~{key}")
            yield from [{key: _value(before.recipe.config, key)}] if before.recipe else ()


def _value(config: Config, key: str) -> Any:
    return dict(walk(config.model_dump(mode="json"))).get(key)


def _valid_sizes(key: str, size: int, error: Problem, diagnosis: Diagnosis) -> Iterator[Change]:
    """Valid sizes, the nearest first. The rules are asked directly, as loading the recipe for each would be slow."""
    assert diagnosis.recipe
    config, model = diagnosis.recipe.config, diagnosis.model
    allowed = {problem.key for problem in diagnosis.errors if problem != error}
    devices = config.cluster.num_nodes * config.cluster.ranks_per_node or config.cluster.cpu_ranks
    sizes = {n for n in range(1, 1025) if devices % n == 0 or not n & (n - 1)} - {size}
    for other in sorted(sizes, key=lambda other: (abs(math.log(other / size)), other)):
        if {p.key for p in plan_problems(config.changed({key: other}), model, teachers=diagnosis.teachers)} <= allowed:
            yield {key: other}
