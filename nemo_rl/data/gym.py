"""Rows of reasoning-gym's tasks.

A process of its own generates them, with a fixed hash seed. Several tasks iterate over sets, and would otherwise give
other rows after each restart.
"""

import json
import os
import signal
import subprocess
import sys
import zlib
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import Any

from nemo_rl.config import Config
from nemo_rl.config.problems import Problem, RecipeError, refuse
from nemo_rl.config.schema.data import GYM, DatasetConfig
from nemo_rl.data.rows import Row

REWARD = "nemo_rl.environments.reasoning_gym.score_answer"
MAX_SECONDS_FOR_A_ROW = 120
_ROWS_AT_ONCE = 64


def check_task(config: Config, source: DatasetConfig, key: str) -> None:
    """Generates one row, since some options fail only then."""
    if source.dataset_name == GYM:
        require_a_scorer(config, source, key)
        next(rows(source.model_copy(update={"max_samples": 1}), key, seed=0))


def require_a_scorer(config: Config, source: DatasetConfig, key: str) -> None:
    env = config.env.get(source.env_name)
    if source.dataset_name == GYM and env and env.has_default_reward:
        cause = f"env.{source.env_name} grades math, which is not how {source.task} is scored."
        remedy = f"Set {key}.env_name to gym, and env.gym.reward to {REWARD}."
        raise RecipeError([Problem(f"{key}.env_name", cause, remedy, (f"{key}.task",))])


def rows(source: DatasetConfig, key: str, seed: int) -> Iterator[Row]:
    if not find_spec("reasoning_gym"):
        raise refuse(f"{key}.dataset_name", "reasoning-gym is not installed.", "Run `uv sync --extra reasoning-gym`.")
    # The library seeds row n with seed + n, so nearby seeds would share nearly all their rows.
    seed = zlib.crc32(f"{seed} {key.startswith('data.validation')}".encode()) >> 1
    task = {"name": source.task, "options": source.task_options, "seed": seed, "size": source.size}
    count = min(source.size, source.max_samples or source.size)
    for start in range(0, count, _ROWS_AT_ONCE):
        request = task | {"start": start, "stop": min(start + _ROWS_AT_ONCE, count), "seconds": MAX_SECONDS_FOR_A_ROW}
        yield from _ask(request, key)


def _ask(request: dict[str, Any], key: str) -> list[Row]:
    worker = _worker(os.getpid())
    assert worker.stdin and worker.stdout
    print(json.dumps(request), file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        _worker.cache_clear()
        if worker.wait() == -signal.SIGALRM:
            cause = f"A row of {request['name']} took over {MAX_SECONDS_FOR_A_ROW} s to generate."
            raise refuse(f"{key}.task_options", cause, "Ask for smaller problems, and check that such problems exist.")
        cause = f"The process that generates {request['name']} ended with status {worker.returncode}."
        raise refuse(f"{key}.task", cause, "See its output above, or ask for smaller problems.")
    if isinstance(answer := json.loads(line), dict):
        raise refuse(f"{key}.{answer['key']}", answer["cause"], answer["remedy"])
    return list(answer)


@cache
def _worker(parent: int) -> "subprocess.Popen[str]":
    """It serves every data set, since importing the library takes seconds, and it ends with this process."""
    return subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", "-m", "nemo_rl.data.gym_tasks"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)},
        process_group=0,  # a signal to the run's group is the driver's to answer
    )
