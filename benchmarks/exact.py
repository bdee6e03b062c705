"""Exact mode's mismatch and its cost: 10 GRPO steps with and without it, on one GPU.

    python benchmarks/exact.py [smollm2] [moe] [OVERRIDE ...]

SmolLM2 learns to add. The MoE is a random Qwen3-MoE of 270M parameters with a random reward, whose responses have 128
tokens. The runs start side by side, and take their first two steps so, since those compile kernels. Then each has the
GPU to itself for the other eight. A time is the median of the last seven steps.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from asyncio import to_thread
from multiprocessing.connection import wait
from pathlib import Path
from statistics import median

from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.models.published import PUBLISHED

RECIPE, STEPS, FIRST_ALONE = "grpo-smollm2-135m-1n1g-megatron", 10, 3
COMMON = [
    f"grpo={{max_num_steps:{STEPS},val_period:0,val_at_start:false,val_at_end:false}}",
    "checkpointing.enabled=false",
    "policy.generation_batch_size=128",
    "policy.generation.vllm_cfg.gpu_memory_utilization=0.05",
]
MOE = PUBLISHED["Qwen/Qwen3-30B-A3B"] | {"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 3072}
MOE |= {"num_attention_heads": 16, "num_experts": 32, "moe_intermediate_size": 384}
MOE |= {"vocab_size": 49_152, "eos_token_id": 2}  # for SmolLM2's tokenizer
PHASES = ("generation", "policy_training", "total_step_time")


def overrides_of(model: str, folder: Path) -> list[str]:
    if model == "smollm2":
        return []
    (folder / "config.json").write_text(json.dumps(MOE))
    return [
        f"policy={{model_name:'{folder}',random_init:true,tokenizer:{{name:HuggingFaceTB/SmolLM2-135M-Instruct}}}}",
        "policy.generation={max_new_tokens:128,stop_token_ids:[]}",
        "env.sums.reward=nemo_rl.environments.toy.coin_flip",
    ]


def train_in_turn(arguments: list[str], warm, gpu) -> None:
    restrict_connections(ClusterConfig())  # before Ray is imported
    from nemo_rl.algorithms.grpo import Grpo
    from nemo_rl.cli.main import main

    generate, run = Grpo.generate, Grpo.run

    async def generate_in_turn(self, step):
        if step == FIRST_ALONE:
            await to_thread(warm.wait)
            await to_thread(gpu.acquire)
        return await generate(self, step)

    async def run_and_pass_on(self):
        await run(self)
        gpu.release()

    Grpo.generate, Grpo.run = generate_in_turn, run_and_pass_on
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    main(["train", "--config", RECIPE, *arguments])


def row_of(model: str, exact: bool, logs: Path) -> str:
    rows = [row for row in map(json.loads, (logs / "metrics.jsonl").read_text().splitlines()) if row["step"]]
    assert len(rows) == STEPS and all(row["train/grad_norm"] > 0 for row in rows), "a step changed no weight"
    mismatch = max(row["train/token_mult_prob_error"] for row in rows) - 1
    differing, tokens = (
        sum(row[f"train/{name}"] for row in rows) for name in ("differing_tokens", "global_valid_toks")
    )
    seconds = (f"{median(row[f'timing/train/{phase}'] for row in rows[FIRST_ALONE:]):.3f}" for phase in PHASES)
    return f"| {model} | {exact} | {mismatch:.3g} | {differing:,.0f} | {tokens:,.0f} | {' | '.join(seconds)} |"


if __name__ == "__main__":
    given = [argument for argument in sys.argv[1:] if "=" in argument]
    models = [name for name in ("smollm2", "moe") if name in sys.argv] or ["smollm2", "moe"]
    folder, context = Path(tempfile.mkdtemp(prefix="benchmark-")), multiprocessing.get_context("spawn")
    logs = {(model, exact): folder / f"{model}-{exact}" for model in models for exact in (False, True)}
    turns, running = (context.Barrier(len(logs)), context.Semaphore()), {}
    for (model, exact), own in logs.items():
        arguments = [*COMMON, *overrides_of(model, folder), f"policy.generation.exact={exact}", f"logger.log_dir={own}"]
        process = context.Process(target=train_in_turn, args=([*arguments, *given], *turns))
        process.start()
        running[process.sentinel] = process
    while running:
        (ended := running.pop(wait(running)[0])).join()
        if ended.exitcode:  # the others would wait for it
            turns[0].abort()
            turns[1].release()
            sys.exit(f"A run failed. The logs are in {folder}.")
    print("| Model | Exact | Largest mismatch | Differing tokens | Sampled tokens | Generation | Update | Step |")
    print(*(row_of(*case, own) for case, own in logs.items()), sep="\n")
