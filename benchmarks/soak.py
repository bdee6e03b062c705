"""A 200-step run in which workers are killed or frozen at random, or with no faults, one that must stay flat.

python benchmarks/soak.py [FAULTS [SEED]]
"""

import contextlib
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

RECIPE, STEPS, SETTLED = "grpo-glm5.2-tiny-1n0g-megatron-restarts", 200, 20
KINDS = {"engine": "engine-", "policy rank": "policy-rank-", "reward worker": None}  # with the names of their logs


def is_a(kind: str, process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            return False
        if log := KINDS[kind]:
            return Path(f"/proc/{process.pid}/fd/1").resolve().name.startswith(log)
        return "spawn_main" in " ".join(process.cmdline())
    return False


def usage(driver: psutil.Process) -> dict[str, tuple[float, int]]:
    """MiB and open files."""
    family = driver.children(recursive=True)
    groups = {"driver": [driver]} | {kind: [own for own in family if is_a(kind, own)] for kind in KINDS}
    groups["all"] = [driver, *family]
    return {
        name: (sum(own.memory_full_info().pss for own in group) / 2**20, sum(own.num_fds() for own in group))
        for name, group in groups.items()
    }


def main(folder: Path, faults: int, rng: random.Random) -> None:
    overrides = [f"logger.log_dir={folder}", f"checkpointing.checkpoint_dir={folder}/saved"]
    command = [sys.executable, Path(__file__).parents[1] / "examples/run_grpo.py", "--config", RECIPE, *overrides]
    due, injected, metrics = sorted(rng.sample(range(2, STEPS - 5), faults)), Counter[str](), folder / "metrics.jsonl"
    looks = [] if faults else [SETTLED, 60, 100, 140, STEPS - 2]
    started, driver = time.monotonic(), psutil.Popen(command, stdout=sys.stderr)
    while driver.poll() is None:
        time.sleep(rng.uniform(0, 0.5))
        step = metrics.read_text().count("\n") - 1 if metrics.exists() else 0
        if looks and step >= looks[0]:
            shown = (f"{name} {mib:.0f} MiB, {files} files" for name, (mib, files) in usage(driver).items())
            print(f"step {looks.pop(0)}: {'; '.join(shown)}", flush=True)
        kind, fault = rng.choice(list(KINDS)), rng.choice([signal.SIGKILL, signal.SIGSTOP])
        if due and step >= due[0] and (victims := [own for own in driver.children(recursive=True) if is_a(kind, own)]):
            rng.choice(victims).send_signal(fault)
            injected[f"{kind} {'killed' if fault == signal.SIGKILL else 'frozen'}"] += 1
            due.pop(0)
    rows = list(map(json.loads, metrics.read_text().splitlines()))
    reward = [row["validation/reward"] for row in rows if "validation/reward" in row]
    print(f"Status {driver.returncode} after {time.monotonic() - started:.0f} s. Faults: {dict(injected)}")
    print(f"Reward {reward[0]:.3f} -> {reward[-1]:.3f}.", {k: v for k, v in rows[-1].items() if "restarts" in k})
    assert driver.returncode == 0 and not due and reward[-1] > 0.8
    assert [row["step"] for row in rows] == list(range(STEPS + 1))


if __name__ == "__main__":
    count, seed = [*map(int, sys.argv[1:]), *(20, 0)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), count, random.Random(seed))
