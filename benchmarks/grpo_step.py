"""A whole GRPO step on one GPU, against TRL's GRPOTrainer with colocated vLLM.

    uv run --with trl==1.20.0 benchmarks/grpo_step.py [dense] [moe] [--prompt TOKENS] [--response TOKENS]

A step generates 16 groups of 8, scores them, updates with AdamW and refits the engine. Both sides get the same random
weights, prompts and reward, and neither recomputes or lets its engine sleep. TRL keeps no float32 master weights, and
has its importance correction off, which spares it a forward pass; both favour it. A time is the median of the steps
after the second, and counts only if both sides generated as many tokens and had a gradient.
"""

import argparse
import json
import multiprocessing
import os
import random
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from runs import profile, seconds_by_phase, train

from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.environments import Attempt
from nemo_rl.environments.toy import coin_flip
from nemo_rl.models.published import PUBLISHED

MODELS = {
    "dense": PUBLISHED["Qwen/Qwen2.5-1.5B"],
    "moe": PUBLISHED["Qwen/Qwen3-30B-A3B"] | {"num_hidden_layers": 4},
}
GROUPS, GROUP, STEPS, MICRO_BATCH, TEMPLATE_TOKENS = 16, 8, 5, 16, 19


def write_task(folder: Path, model: str, prompt: int) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from nemo_rl.config.schema.policy import TokenizerConfig
    from nemo_rl.data.tokenizer import Tokenizer

    config = AutoConfig.for_model(**MODELS[model] | {"eos_token_id": 0})
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    torch.cuda.empty_cache()
    Tokenizer(TokenizerConfig(name="bytes"), config.vocab_size).hf.save_pretrained(folder / "tokenizer")
    texts = ("".join(random.choices(string.ascii_letters, k=prompt - TEMPLATE_TOKENS)) for _ in range(GROUPS * STEPS))
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"input": text, "output": "0"}) for text in texts))


def ours(folder: Path, prompt: int, response: int) -> tuple[dict[str, float], float]:
    """Seconds by phase, and the mean length of a response."""
    tokens = 6 * (prompt + GROUP * response)
    rows = train(
        "grpo-smollm2-135m-1n1g-megatron",
        f"grpo={{max_num_steps:{STEPS},val_at_start:false,val_period:0,val_at_end:false}}",
        f"policy={{model_name:'{folder}/model',max_total_sequence_length:{prompt + response}}}",
        f"policy={{tokenizer:{{name:bytes}},generation:{{max_new_tokens:{response}}}}}",
        f"policy.sequence_packing={{train_mb_tokens:{tokens},logprob_mb_tokens:{tokens}}}",
        "policy.megatron_cfg.optimizer.lr=1e-6",
        f"data.train={{dataset_name:ResponseDataset,data_path:'{folder}/rows.jsonl',split_validation_size:0}}",
        "env.sums.reward=nemo_rl.environments.toy.coin_flip",
    )
    assert min(row["train/grad_norm"] for row in rows) > 0
    return seconds_by_phase(rows), fmean(row["train/mean_gen_tokens_per_sample"] for row in rows)


def theirs(folder: Path, model: str, prompt: int, response: int) -> tuple[float, float]:
    write_task(folder, model, prompt)
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    clock = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            torch.cuda.synchronize()
            clock.append(time.perf_counter())

    def reward(prompts, completions, **unused):
        return [coin_flip(Attempt([], reply[0]["content"], "length", None, {})) for reply in completions]

    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    tokenizer.save_pretrained(folder / "model")  # where its engine looks for one
    arguments = GRPOConfig(
        str(folder / "trl"),
        model_init_kwargs={"dtype": "bfloat16"},
        max_steps=STEPS,
        num_generations=GROUP,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=GROUPS * GROUP // MICRO_BATCH,
        max_completion_length=response,
        learning_rate=1e-6,
        gradient_checkpointing=False,
        router_aux_loss_coef=0.0,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_gpu_memory_utilization=0.15,
        vllm_max_model_length=prompt + response + 1,
        vllm_importance_sampling_correction=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    rows = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": row["input"]}]} for row in rows])
    trainer = GRPOTrainer(str(folder / "model"), reward, arguments, data, None, tokenizer, callbacks=[Clock()])
    trainer.train()
    logged = [row for row in trainer.state.log_history if "grad_norm" in row]
    assert min(row["grad_norm"] for row in logged) > 0
    return median(b - a for a, b in pairwise(clock[1:])), fmean(row["completions/mean_length"] for row in logged)


def apart(function, *arguments):
    """In a process of its own, which prints to standard error, and gives the GPU back as it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--prompt", type=int, default=1024)
    parser.add_argument("--response", type=int, default=256)
    options = parser.parse_args()
    restrict_connections(ClusterConfig())
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            peer, their_length = apart(theirs, Path(scratch), name, options.prompt, options.response)
            print(f"TRL takes {peer:.2f} s.", file=sys.stderr)
            seconds, length = ours(Path(scratch), options.prompt, options.response)
        assert abs(length / their_length - 1) < 0.02, (length, their_length)
        step = seconds["total_step_time"]
        print(f"{name}: ours {step:.2f} s, TRL {peer:.2f} s, {peer / step:.2f}x. Ours: {profile(seconds)}.", flush=True)
