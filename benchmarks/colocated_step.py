"""A colocated step with vLLM on one GPU that nothing else uses: its time by phase, its memory and its mismatch.

    python benchmarks/colocated_step.py [CASE ...] [--gsm8k TRAIN_JSONL]

`mini` needs a GPU that holds both sides, such as an H200. In `mini-capped` this process takes all but 80 GiB of it, and
the engine gets a cache of 56 GiB, so that the whole policy has to move. The peak is the most that the driver reported
as used, less what was in use before.
"""

import argparse
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from runs import profile, seconds_by_phase, train

from nemo_rl.config import load_config
from nemo_rl.models.model import read_model
from nemo_rl.planning.hardware import GIB, gpu_here
from nemo_rl.planning.offload import plan_memory
from nemo_rl.planning.plan import make_plan

MINI = ["grpo-glm5.2-mini-1n1g-megatron", "policy.generation.backend=vllm", "policy.router_replay.enabled=true"]
CASES = {  # the GiB that are left free, the recipe, and its overrides
    "mini": (None, *MINI),
    "mini-capped": (
        80,
        *MINI,
        f"+policy.generation.vllm_kwargs.kv_cache_memory_bytes={56 * GIB}",
        "grpo.max_num_steps=5",
    ),
    "smollm2": (None, "grpo-smollm2-135m-1n1g-megatron"),
    "smollm2-lora": (None, "grpo-smollm2-135m-1n1g-megatron-lora"),
}


def pinned_rate() -> float:
    """Bytes a second, there and back."""
    host, device = (
        torch.empty(2 * GIB, dtype=torch.uint8, pin_memory=True),
        torch.empty(2 * GIB, dtype=torch.uint8, device="cuda"),
    )
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        device.copy_(host.copy_(device))
        seconds.append(time.perf_counter() - start)
    return 2 * host.nbytes / min(seconds)


@contextmanager
def watching_memory() -> Iterator[list[float]]:
    readings, is_over = [gpu_here().taken], threading.Event()

    def read() -> None:
        while not is_over.wait(0.1):
            readings.append(gpu_here().taken)

    threading.Thread(target=read, daemon=True).start()
    yield readings
    is_over.set()


def measure(name: str, free: int | None, recipe: str, *overrides: str) -> None:
    rate = free and pinned_rate()
    torch.cuda.empty_cache()
    ballast = free and torch.empty(int(gpu_here().free) - free * GIB, dtype=torch.uint8, device="cuda")
    config = load_config(recipe, overrides)
    memory = plan_memory(
        config, make_plan(config, model=read_model(config.policy, use_published_sizes=True)), gpu_here()
    )
    with watching_memory() as readings:
        rows = train(recipe, *overrides)
    del ballast
    seconds, peak = seconds_by_phase(rows), max(readings) - readings[0]
    step, work = seconds["total_step_time"], seconds["generation"] + seconds["policy_training"]
    print(f"\n{name}, on the {gpu_here().name}: {memory.offload.summary()}.")
    print(f"A step takes {step:.3f} s, {step / work:.2f} times its generation and its update: {profile(seconds)}.")
    print(f"Memory: {memory.peak / GIB:.1f} GiB predicted, {peak / GIB:.1f} measured, {memory.peak / peak - 1:+.1%}.")
    for metric in ("train/token_mult_prob_error", "train/refit_probe_error", "validation/accuracy"):
        print(metric, *(f"{row[metric]:.3f}" for row in rows if metric in row), flush=True)
    if rate:
        state = memory.offload.optimizer * memory.stages[0].phases["training"]["optimizer"]
        ours = state / seconds["prepare_for_generation/offload"]
        print(
            f"{state / 1e9:.1f} GB of state leave at {ours / 1e9:.1f} GB/s, {ours / rate:.0%} of a pinned copy's rate."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--gsm8k", help="for a machine that cannot reach the Hub")
    arguments = parser.parse_args()
    for case in arguments.cases:
        measure(
            case, *CASES[case], *[f"data.train.data_path={arguments.gsm8k}"] * bool(arguments.gsm8k and "mini" in case)
        )
