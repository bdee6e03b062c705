"""Running a command as an agent. It gets the task in files, and leaves its reward in one."""

import ast
import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from nemo_rl.agents.children import Children
from nemo_rl.agents.endpoint.server import Endpoint
from nemo_rl.agents.task import Task
from nemo_rl.agents.variables import agent_variables
from nemo_rl.environments.errors import CallFailed
from nemo_rl.environments.values import as_components
from nemo_rl.tracking.terminal import printable

_KEPT_BYTES, _SHOWN_LINES, _MAX_REWARD_BYTES = 8192, 30, 65536


def run_command(
    words: Sequence[str], task: Task, endpoint: Endpoint, children: Children, folder: str, echoes: bool
) -> dict[str, float] | None:
    with TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as own:
        prompt, task_file, reward_file = (Path(own, name) for name in ("prompt.txt", "task.json", "reward.json"))
        prompt.write_text(task.prompt, "utf-8", "replace")
        task_file.write_text(json.dumps(asdict(task) | {"prompt": task.prompt}, default=str))
        variables = agent_variables(endpoint.base_url, endpoint.api_key, endpoint.model)
        variables |= {"NEMO_RL_TASK_FILE": str(task_file), "NEMO_RL_REWARD_FILE": str(reward_file)}
        with prompt.open("rb") as stdin:
            # In a session of its own, a script's `kill 0` reaches no other episode.
            process = subprocess.Popen(
                words, 0, None, stdin, subprocess.PIPE, subprocess.STDOUT, env=variables, start_new_session=True
            )
        output = bytearray()
        reader = threading.Thread(target=_keep_the_end, args=(process.stdout, output, echoes), daemon=True)
        reader.start()
        status = process.wait()
        children.end(grace_seconds=1)
        reader.join(timeout=1)
        if status:
            raise _failure(status, bytes(output))
        return _read_reward(reward_file) if reward_file.exists() else None


def _keep_the_end(pipe: IO[bytes], output: bytearray, echoes: bool) -> None:
    with pipe:
        while chunk := pipe.read(65536):
            output += chunk
            del output[:-_KEPT_BYTES]
            if echoes:
                os.write(sys.stderr.fileno(), chunk)


def _failure(status: int, output: bytes) -> CallFailed:
    lines = printable(output.decode(errors="replace")).strip().splitlines()
    lines = lines[len(output) == _KEPT_BYTES :][-_SHOWN_LINES:]  # the rest of a cut secret would not be concealed
    kind = f"it exited with status {status}" if status > 0 else f"signal {-status} ended it"
    if not lines:
        return CallFailed(kind)
    return CallFailed(f"{kind} after printing: {lines[-1]}", kind, "\n".join([f"{kind} after printing:", *lines]))


def _read_reward(path: Path) -> dict[str, float]:
    with path.open("rb") as file:
        text = file.read(_MAX_REWARD_BYTES)
    try:
        return as_components(_value_of(text))
    except (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError):
        kind = "not a finite number or a JSON object of them"
        raise CallFailed(f"$NEMO_RL_REWARD_FILE holds {text.decode(errors='replace')!r:.80}, {kind}", kind) from None


def _value_of(text: bytes) -> object:
    """JSON, or what Python and bc print: `True`, `{'a': 1}` and `.5`."""
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text.decode("utf-8-sig").strip())
