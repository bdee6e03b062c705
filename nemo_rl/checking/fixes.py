"""Finding overrides that mend an error, by trying them: one counts if that error goes and no other comes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from nemo_rl.checking.diagnosis import Diagnosis, Subject
from nemo_rl.config.overrides import as_overrides
from nemo_rl.config.problems import Change, Problem, is_within
from nemo_rl.config.schema import schema_keys
from nemo_rl.planning.plan import plan_problems

MAX_ERRORS, MAX_TRIES = 30, 8
# What is trained, and on what, only the user knows: a default in their place would be no fix.
_THE_TASK = (
    "policy.model_name", "policy.tokenizer.name", "dataset_name", "data_path", "prompt_file", "env_name", "reward",
    "data.train",
)  # fmt: skip


def with_fixes(subject: Subject, diagnosis: Diagnosis) -> Diagnosis:
    mended = [replace(error, verified=_fix(subject, diagnosis, error)) for error in diagnosis.errors[:MAX_ERRORS]]
    return replace(diagnosis, errors=mended + diagnosis.errors[MAX_ERRORS:])


def fix_for_all(subject: Subject, diagnosis: Diagnosis) -> tuple[str, ...]:
    """Overrides with which the recipe has no error, if the verified fixes lead there."""
    overrides: tuple[str, ...] = ()
    for _ in range(3):  # a fix may uncover an error, or two may set the same key
        if not all(error.verified for error in diagnosis.errors):
            break
        overrides += tuple(dict.fromkeys(own for error in diagnosis.errors for own in error.verified))
        mended = replace(subject, overrides=[*subject.overrides, *overrides])
        if not (diagnosis := mended.diagnose()).errors:
            return overrides
        diagnosis = with_fixes(mended, diagnosis)
    return ()


def _fix(subject: Subject, diagnosis: Diagnosis, error: Problem) -> tuple[str, ...]:
    others = {own.key for own in diagnosis.errors if own != error}
    for change in islice(_candidates(error, diagnosis), MAX_TRIES):
        overrides = as_overrides(change)
        left = subject.diagnose(*overrides).errors
        if error not in left and all(own.key in others for own in left):
            return overrides
    return ()


def _candidates(error: Problem, diagnosis: Diagnosis) -> Iterator[Change]:
    yield from error.fixes
    if error.key.endswith(_THE_TASK) or error.key.rpartition(".")[0] == "env":
        return
    recipe = diagnosis.recipe
    for key in (error.key, *error.involves):
        is_known = recipe and key in schema_keys() and not recipe.doubts(key)
        value = recipe.config.at(key) if recipe and is_known and not is_within(key, "data") else None
        if isinstance(value, bool):
            yield {key: not value}
        elif key.endswith("parallel_size") and isinstance(value, int):
            yield from islice(_valid_sizes(key, value, error, diagnosis), 2)
        elif key in diagnosis.origins and not key.endswith(_THE_TASK) and not key.startswith("cluster.num"):
            yield {key: ...}


def _valid_sizes(key: str, size: int, error: Problem, diagnosis: Diagnosis) -> Iterator[Change]:
    """The nearest first. The layout's rules are asked directly, since loading the recipe for each would be slow."""
    assert diagnosis.recipe
    config, model = diagnosis.recipe.config, diagnosis.model.architecture if diagnosis.model else None
    allowed = {own.key for own in diagnosis.errors if own != error}
    devices = config.cluster.num_nodes * config.cluster.gpus_per_node or config.cluster.cpu_ranks
    sizes = {n for n in range(1, 1025) if devices % n == 0 or not n & (n - 1)} - {size}
    for other in sorted(sizes, key=lambda other: (abs(math.log(other / size)), other)):
        if all(own.key in allowed for own in plan_problems(config.changed({key: other}), model)):
            yield {key: other}
