"""FP8 training of SmolLM2-135M beside bfloat16, on one GPU.

    python benchmarks/fp8_runs.py loss GSM8K.jsonl [OVERRIDE ...]
    python benchmarks/fp8_runs.py mismatch [OVERRIDE ...]

`loss` trains 100 SFT steps in each precision, on the same batches of the file's `question` and `answer`.
`mismatch` runs 6 GRPO steps with FP8 rollouts in vLLM. vLLM needs whole blocks, so the model is padded with zeros from
576 columns to 768 and from 9 heads to 12, which leaves its function as it was.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import torch.nn.functional as F
from runs import Rows, train
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, FP8 = "HuggingFaceTB/SmolLM2-135M-Instruct", "policy.megatron_cfg.fp8_cfg.enabled"
SFT = ["policy.precision=bfloat16", "cluster.gpus_per_node=1", "sft.max_num_steps=100"]
SFT += ["policy.train_global_batch_size=32", "policy.max_total_sequence_length=1024", "sft.val_period=0"]
SFT += ["policy.sequence_packing.train_mb_tokens=16384", "policy.sequence_packing.logprob_mb_tokens=16384"]
GRPO = ["grpo.max_num_steps=6", "grpo.val_period=0", "grpo.val_at_start=false", "grpo.val_at_end=false"]
GRPO += ["policy.generation.vllm_cfg={precision:fp8,enforce_eager:true}", "policy.generation.max_new_tokens=48"]


def in_both(recipe: str, overrides: list[str]) -> list[Rows]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda on: train(recipe, f"{FP8}={on}", *overrides), ("false", "true")))


def loss(data: str, *overrides: str) -> None:
    source = {"dataset_name": "ResponseDataset", "data_path": data, "input_key": "question", "output_key": "answer"}
    settings = [*SFT, *(f"data.train.{key}={value}" for key, value in source.items()), *overrides]
    plain, fp8 = ([row["train/loss"] for row in rows] for rows in in_both("sft-smollm2-135m-1n0g-megatron", settings))
    assert len(plain) == 100, "The file has too few rows for 100 steps."
    print("| Steps | bfloat16 | FP8 | Difference |")
    for start in range(0, len(plain), 20):
        theirs, ours = mean(plain[start : start + 20]), mean(fp8[start : start + 20])
        print(f"| {start + 1} to {start + 20} | {theirs:.4f} | {ours:.4f} | {ours / theirs - 1:+.2%} |")
    print(f"The largest difference in a step is {max(abs(b / a - 1) for a, b in zip(plain, fp8, strict=True)):.2%}.")


def mismatch(*overrides: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_padded(Path(folder))
        runs = in_both("grpo-smollm2-135m-1n1g-megatron", [*GRPO, f"policy.model_name={folder}", *overrides])
    print("| Trainer | gen_kl_error | token_mult_prob_error |")
    for name, rows in zip(("bfloat16", "FP8"), runs, strict=True):
        kl, error = (mean(row[f"train/{key}_error"] for row in rows) for key in ("gen_kl", "token_mult_prob"))
        print(f"| {name} | {kl:.5f} | {error:.4f} |")


def save_padded(folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
    for weight in model.parameters():
        if weight.dim() == 1:  # a norm's mean now includes the zeros
            weight.data = F.pad(weight.data * (576 / 768) ** 0.5, (0, 192))
            continue
        rows, columns = ({576: 768, 192: 256}.get(size, size) for size in weight.shape)
        weight.data = F.pad(weight.data, (0, columns - weight.shape[1], 0, rows - weight.shape[0]))
    model.config.update({"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64})
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


if __name__ == "__main__":
    {"loss": loss, "mismatch": mismatch}[sys.argv[1]](*sys.argv[2:])
