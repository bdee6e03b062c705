"""A whole step of the SmolLM2 recipe on the CPU, against TRL's GRPOTrainer on the same work.

    uv run --with trl==1.20.0 benchmarks/smollm2_step.py [SEED]

Both get the recipe's prompts, reward, group size, learning rate and number of steps, and the allocator settings that
our workers use. `nemo-rl eval` then scores both results on the same held-out prompts. The first step is not timed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from nemo_rl.config import load_config
from nemo_rl.data.examples import load_examples
from nemo_rl.distributed.network import NO_REPORTING
from nemo_rl.environments import Attempt
from nemo_rl.environments.toy import last_integer

RECIPE = "grpo-smollm2-135m-1n0g-megatron"
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def nemo_rl(*arguments: object) -> None:
    command = [sys.executable, "-c", "from nemo_rl.cli.main import main; main()", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)


def ours(folder: Path, seed: int) -> list[float]:
    saving = f"checkpointing={{enabled:true,save_period:99,save_optimizer:false,checkpoint_dir:'{folder}/saved'}}"
    settings = f"grpo={{seed:{seed},val_at_start:false,val_at_end:false}}"
    nemo_rl("train", "--config", RECIPE, f"logger.log_dir={folder}", saving, settings)
    nemo_rl("export", folder / "saved", folder / "model")
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row["timing/train/total_step_time"] - row["timing/train/checkpointing"] for row in rows]


def theirs(folder: Path, seed: int) -> list[float]:
    subprocess.run(
        [sys.executable, __file__, "trl", folder, str(seed)],
        env=os.environ | KEEP_FREED_MEMORY,
        check=True,
        stdout=sys.stderr,
    )
    return json.loads((folder / "seconds.json").read_text())


def train_with_trl(folder: Path, seed: int) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    config, clock = load_config(RECIPE), []

    class Clock(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            clock.append(time.perf_counter())

        on_step_end = on_train_begin

    def reward(prompts, completions, gold, **unused):
        own = zip(prompts, completions, gold, strict=True)
        return [last_integer(Attempt(prompt, reply[0]["content"], "stop", answer, {})) for prompt, reply, answer in own]

    arguments = GRPOConfig(
        str(folder),
        seed=seed,
        max_steps=config.grpo.max_num_steps,
        num_generations=config.grpo.num_generations_per_prompt,
        per_device_train_batch_size=config.policy.train_global_batch_size,
        max_completion_length=config.policy.generation.max_new_tokens,
        learning_rate=config.policy.megatron_cfg.optimizer.lr,
        lr_scheduler_type="constant",
        beta=0.0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    rows = Dataset.from_list([{"prompt": own.messages, "gold": own.gold} for own in load_examples(config).train])
    trainer = GRPOTrainer(config.policy.model_name, reward, arguments, rows, callbacks=[Clock()])
    trainer.train()
    trainer.save_model(str(folder / "model"))
    (folder / "seconds.json").write_text(json.dumps([end - start for start, end in pairwise(clock)]))


def accuracy(model: Path, folder: Path) -> float:
    nemo_rl(
        "eval", "--config", RECIPE, f"logger.log_dir={folder}", f"policy.model_name={model}", "grpo.max_val_samples=128"
    )
    return json.loads((folder / "eval_001" / "scores.json").read_text())["mean@1"]


if __name__ == "__main__":
    os.environ.update(NO_REPORTING)
    if sys.argv[1:2] == ["trl"]:
        sys.exit(train_with_trl(Path(sys.argv[2]), int(sys.argv[3])))
    with tempfile.TemporaryDirectory() as scratch:
        for name, train in {"nemo_rl": ours, "TRL": theirs}.items():
            (folder := Path(scratch) / name).mkdir()
            seconds = train(folder, int(sys.argv[1]) if sys.argv[1:] else 42)
            print(
                f"{name}: {fmean(seconds[1:]):.2f} s a step; accuracy {accuracy(folder / 'model', folder):.3f}",
                flush=True,
            )
