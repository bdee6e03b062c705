"""An asynchronous step against generation and training alone, when response times have a long tail.

    python benchmarks/overlap.py        # every row
    python benchmarks/overlap.py 32     # the rows with that many prompts

The tiny GLM-5.2's trainer has a core to itself, as it would have GPUs; the engine, the driver and Ray share another. An
environment makes each episode wait for a time that is drawn from a log-normal distribution, as long responses would on
an engine with room for them all. A synchronous run shows what each phase takes alone. The first steps are not timed.
Each row is followed by what the asynchronous run's trainer waits for, which adds up to the step less its updates.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path
from statistics import fmean

import psutil

from nemo_rl.environments import Attempt
from nemo_rl.environments.toy import coin_flip

WARM_UP = 4
CASES = [(256, 0.1, 10), (256, 0.6, 10), (32, 0.04, 24)]  # prompts, the median wait in seconds, steps
WAITS = {
    "rollouts and rewards": ("exposed_generation", "reward_calculation"),
    "the weights to leave": ("prepare_for_generation/total",),
    "the proof": ("exposed_refit_proof",),
    "step 20's mismatch breakdown": ("mismatch_breakdown",),
    "prompts and advantages": ("data_processing", "advantage_calculation", "training_prep"),
}


async def slow_coin_flip(attempt: Attempt, median: float) -> float:
    await asyncio.sleep(median * random.Random(attempt.messages[0]["content"]).lognormvariate(0, 1))
    return coin_flip(attempt)


def give_the_trainer_a_core(run: psutil.Process) -> None:
    for process in run.children(recursive=True):
        if Path(f"/proc/{process.pid}/fd/1").resolve().name == "policy-rank-0.log":
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {max(os.sched_getaffinity(0))})


def seconds(prompts: int, median: float, steps: int, age: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [
            f"grpo={{max_num_steps:{steps},num_prompts_per_step:{prompts}}}",
            "grpo={val_period:0,val_at_start:false,val_at_end:false}",
            f"grpo.async_grpo.max_trajectory_age_steps={age}",
            "policy.generation={max_new_tokens:6,stop_token_ids:[]}",
            f"env.letters={{reward:'{__file__}:slow_coin_flip',num_workers:9999,timeout_s:999,options:{{median:{median}}}}}",
            f"logger={{log_dir:'{folder}',monitor_gpus:false}}",
        ]
        command = ["examples/run_grpo.py", "--config", "grpo-glm5.2-tiny-1n0g-megatron-async", *overrides]
        run = psutil.Popen(
            ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, *command],
            stdout=subprocess.DEVNULL,
            cwd=Path(__file__).parents[1],
        )
        while run.poll() is None and not (Path(folder) / "metrics.jsonl").exists():
            time.sleep(0.5)
        give_the_trainer_a_core(run)
        assert run.wait() == 0
        rows = list(map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines()))
    timed = rows[WARM_UP:-1]  # the last has no generation beside it
    phases = ("generation", "policy_training", "total_step_time", *chain.from_iterable(WAITS.values()))
    return {phase: fmean(row.get(f"timing/train/{phase}", 0) for row in timed) for phase in phases}


def compare(prompts: int, median: float, steps: int) -> str:
    alone, together = seconds(prompts, median, steps, age=0), seconds(prompts, median, steps, age=1)
    step, updating = together["total_step_time"], together["policy_training"]
    waits = {name: sum(together[phase] for phase in phases) for name, phases in WAITS.items()}
    waits["the rest of the driver"] = step - updating - sum(waits.values())
    generation, training = alone["generation"] + alone["reward_calculation"], alone["policy_training"]
    return (
        f"{prompts} prompts, median {median} s: generation {generation:.2f} s, training {training:.2f} s, synchronous "
        f"step {alone['total_step_time']:.2f} s, asynchronous step {step:.2f} s, "
        f"{step / max(generation, training):.2f} of the slower\n"
        f"  Its update takes {updating:.2f} s, and the trainer waits for "
        + ", ".join(f"{name} {1000 * own:.0f} ms" for name, own in waits.items())
    )


if __name__ == "__main__":
    for case in CASES:
        if str(case[0]) in sys.argv[1:] or not sys.argv[1:]:
            print(compare(*case), flush=True)
