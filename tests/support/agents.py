"""Agents that do what their prompt says, well or badly. As a script, this is the same agent as a command."""

import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

# One child leaves its session and its parent, and one clears its environment. They write their ids to the file $0.
CHILDREN = (
    """(setsid sh -c 'echo $$ >>"$0"; exec sleep 600' "$0" &) ; env -i sleep 600 & echo $! $$ >>"$0"; exec sleep 600"""
)


def call(endpoint, *texts):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    body = json.dumps({"model": endpoint.model, "messages": messages}).encode()
    headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, headers)
    ) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def pids_in(path):
    return list(map(int, path.read_text().split())) if path.exists() else []


async def obedient(task, endpoint, folder=""):
    order, notes = task.prompt.partition(" ")[0], Path(folder, f"{task.prompt}.txt")
    if order == "silent":
        return 1
    first = call(endpoint, task.prompt)
    if "parent" in task.prompt:
        subprocess.Popen(["sh", "-c", CHILDREN, notes], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while len(pids_in(notes)) < 3:
            time.sleep(0.01)
    match order:
        case "branch":
            call(endpoint, task.prompt, first, "go on")
            call(endpoint, task.prompt, first, "instead")
            return {"correct": 1, "style": 0.5}
        case "meet":  # it blocks until all have come
            notes.write_text(str(os.getpid()))
            while len(list(Path(folder).glob("meet *"))) < task.row["crowd"]:
                time.sleep(0.2)
        case "raise":
            raise KeyError("no such thing")
        case "exit":
            sys.exit(3)
        case "abort":
            os._exit(7)
        case "flaky" if not notes.exists():
            notes.touch()
            raise OSError("not now")
        case "block":
            time.sleep(600)
        case "wait":
            try:
                await asyncio.sleep(600)
            finally:
                Path(folder, "cleaned up").touch()
        case "chatter":
            while True:
                try:
                    call(endpoint, task.prompt)
                except OSError:
                    await asyncio.sleep(0.05)
        case "variables":
            notes.write_text(json.dumps({"given": endpoint.base_url, **os.environ}))
        case "debug":
            breakpoint()
        case "text":
            return first
        case "unscored":
            return None
    return 1


def swapped(endpoint, task):
    return 1


def length(completion_ids, **_):
    return [len(own) for own in completion_ids]


def is_hello(attempt):
    return float(attempt.answer == "hello")


if __name__ == "__main__":
    row = json.loads(Path(os.environ["NEMO_RL_TASK_FILE"]).read_text())
    assert sys.stdin.read() == row["prompt"] == row["messages"][-1]["content"]
    address = {name: os.environ[f"OPENAI_{name.upper()}"] for name in ("base_url", "api_key", "model")}
    reward = asyncio.run(obedient(SimpleNamespace(**row), SimpleNamespace(**address), sys.argv[1]))
    if reward is not None:
        Path(os.environ["NEMO_RL_REWARD_FILE"]).write_text(json.dumps(reward))
