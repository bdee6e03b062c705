"""Grading math answers."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from functools import cache

from nemo_rl.environments.attempt import Attempt
from nemo_rl.environments.equality import has_value, last_box
from nemo_rl.records.reasoning import final_answer

_ANSWER_LINE = re.compile(r"answer\**\s*:(.*)", re.IGNORECASE)
_SECONDS = 5
_one_at_a_time = threading.Lock()


def grade(response: str, gold: str) -> float:
    """1.0 if the response's final answer equals `gold`, else 0.0.

    The answer is the last `\\boxed{}` after the reasoning, or without one, the last expression. A check that takes over
    5 seconds raises `TimeoutError`.
    """
    is_on_main_thread = threading.current_thread() is threading.main_thread()
    verdict = (_in_time if is_on_main_thread else _in_another_process)(final_answer(response), _text(gold))
    if verdict is None:
        raise TimeoutError(f"Comparing a response with {gold!r} took over {_SECONDS} seconds")
    return float(verdict)


def hf_math_verify(attempt: Attempt) -> float:
    """Grades the last box, or else the last expression. A truncated response needs a box."""
    if attempt.finish_reason == "length" and last_box(attempt.answer) is None:
        return 0.0
    return float(has_value(attempt.answer, _text(attempt.gold)))


def dapo_math_verify(attempt: Attempt) -> float:
    """DAPO's prompts ask for a last line `Answer: ...`. A line that was cut is no answer."""
    text = attempt.answer.rpartition("\n")[0] if attempt.finish_reason == "length" else attempt.answer
    answers = _ANSWER_LINE.findall(text)
    answer = answers[-1].strip().strip("*").strip().removesuffix(".").strip("*$ ") if answers else ""
    return float(has_value(rf"\boxed{{{answer}}}", _text(attempt.gold)))


def _text(gold: object) -> str:
    return "" if gold is None else str(gold)


def _in_time(answer: str, gold: str) -> bool | None:
    """Whether the answer has the gold's value, or None if the time ran out."""
    from math_verify.errors import TimeoutException

    try:
        return has_value(answer, gold, _SECONDS)
    except TimeoutException:
        return None


def _in_another_process(answer: str, gold: str) -> bool | None:
    """Only a main thread can be interrupted by a timer, so other threads ask a subprocess."""
    with _one_at_a_time:
        if _grader(os.getpid()).poll() is not None:
            _grader.cache_clear()
        process = _grader(os.getpid())
        assert process.stdin and process.stdout
        print(json.dumps([answer, gold]), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            raise ChildProcessError(f"The process that compares responses ended with status {process.wait()}")
    return json.loads(line)


@cache
def _grader(parent: int) -> subprocess.Popen[str]:
    """Starts the subprocess, which ends when its input does. multiprocessing would run the caller's script again."""
    command, path = [sys.executable, "-m", __name__], {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | path)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for request in sys.stdin:
        print(json.dumps(_in_time(*json.loads(request))), flush=True)
