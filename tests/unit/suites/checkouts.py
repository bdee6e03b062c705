"""A scratch checkout with the real common.env and tools, in which a few lines stand in for the training."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.recipes import ROOT, environment

# `steps=N` ends a launch after N steps, and the next goes on from there.
TRAINING = """\
import json, os, pathlib, sys
given = dict(word.split("=", 1) for word in sys.argv[3:] if "=" in word)
logs = pathlib.Path(os.environ["SUITE_RUN_DIR"], "logs")
(logs / "arguments.json").write_text(json.dumps(sys.argv[1:]))
(logs / "environment.json").write_text(json.dumps({k: v for k, v in os.environ.items() if k.startswith("TEST_")}))
(logs / "exp_001").mkdir(exist_ok=True)
settings = {"grpo": {"seed": given.get("seed")}, "logger": {"log_dir": str(logs)}}
(logs / "exp_001/config.yaml").write_text(json.dumps(settings))
if "crash" in given:
    sys.exit("\\x1b[31m<b>out of memory</b> & ]]>")
with (logs / "metrics.jsonl").open("a+") as file:
    file.seek(0)
    for step in range(len(file.readlines()) + 1, int(given["grpo.max_num_steps"]) + 1)[: int(given.get("steps", 99))]:
        loss, reward = None if "nan" in given else 1 / step, step * float(given.get("slope", 0.2))
        row = {"train/loss": loss, "train/reward": reward, "timing/train/total_step_time": int(given.get("time", 10))}
        print(json.dumps({"step": step, **row, "format_version": 1}), file=file)
"""
CHECK = 'data["train/reward"]["4"] > 0.5'


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "core.hooksPath=/dev/null"]
    result = subprocess.run(["git", "-C", folder, *identity, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def commit(folder, subject):
    folder.mkdir(exist_ok=True)
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-q", "--allow-empty", "-m", subject)
    return git(folder, "rev-parse", "HEAD")


def make_checkout(root):
    kept = [".gitignore", "ray.sub", "tools/launch", "tests/test_suites/llm/common.env"]
    for name in [*kept, "tests/check_metrics.py", "tests/json_dump_tb_logs.py"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, root / name)
    (root / "pyproject.toml").write_text('[project]\nname = "scratch"\nversion = "1"\nrequires-python = ">=3.12"\n')
    (root / "examples/configs/recipes/llm").mkdir(parents=True)
    (root / "examples/run_grpo.py").write_text(TRAINING)
    return root


def add_script(root, name, overrides="", text=None, nodes=1, gpus=0, steps_per_run=4):
    """By default with the first lines of a shipped script."""
    shipped = (ROOT / "tests/test_suites/llm/grpo-glm5.2-tiny-1n0g-megatron.sh").read_text()
    size = f"--nodes={nodes}" + f" --gpus-per-node={gpus}" * bool(gpus) + " --time=25"
    start = shipped.partition("MAX_STEPS=")[0].replace("--nodes=1 --time=30", size)
    body = f'exit_if_max_steps_reached\ntrain {overrides} "$@"\n' if overrides else "train_and_"
    path = root / f"tests/test_suites/llm/{name}.sh"
    path.write_text(text or f"{start}MAX_STEPS=4\nSTEPS_PER_RUN={steps_per_run}\n{body}check_metrics '{CHECK}'\n")
    (root / f"examples/configs/recipes/llm/{name}.yaml").write_text("grpo: {}\n")
    with (root / "tests/test_suites/nightly.txt").open("a") as file:
        print(path.relative_to(root), file=file)
    return path


def shell_environment(root, **variables):
    """With this environment for `uv run`, and with no site profile."""
    uv = os.environ.get("UV") or shutil.which("uv")
    ours = {
        "UV_NO_SYNC": "1",
        "UV_PROJECT_ENVIRONMENT": sys.prefix,
        "PATH": f"{Path(uv).parent}:{os.environ['PATH']}",
    }
    return environment() | ours | {"HOME": str(root.parent)} | variables


def call(root, *command, **variables):
    env = shell_environment(root, **variables)
    result = subprocess.run(command, cwd=root, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert "Traceback" not in result.stdout, result.stdout
    return result.returncode, result.stdout
