"""`check`'s time model beside the times that the other benchmarks measured. It needs no GPU.

    python benchmarks/time_model.py

Each case describes a benchmark's work to the model. Its measured time is the one in docs/performance.md.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nemo_rl.checking.resources import Resources
from nemo_rl.config import load_config
from nemo_rl.models.published import PUBLISHED
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.plan import make_plan
from nemo_rl.planning.timing.step import step_time
from nemo_rl.planning.timing.work import SampleLengths

MODELS = {"dense": PUBLISHED["Qwen/Qwen2.5-1.5B"], "MoE": PUBLISHED["Qwen/Qwen3-30B-A3B"] | {"num_hidden_layers": 4}}
MINI, RECOMPUTE = "grpo-glm5.2-mini-1n1g-megatron", "policy.megatron_cfg.activation_checkpointing"


class Row(NamedTuple):
    work: str
    gpu: str
    measured: float
    predicted: float
    was_fitted: bool = False  # some constant of the model comes from this measurement


def phases(gpu: str, prompt: int, response: int, recipe: str, *overrides: str) -> dict[str, float]:
    config = load_config(recipe, overrides)
    plan, card = make_plan(config), GPUS[gpu]
    return step_time(
        config, plan, card, Resources.of(config, plan, card).memory, SampleLengths(prompt, response)
    ).phases


def micro_batches_of(tokens: int) -> str:
    return f"policy.sequence_packing={{train_mb_tokens:{tokens},logprob_mb_tokens:{tokens}}}"


def offline_step(folder: Path) -> Iterator[Row]:
    """Prompts and responses have 576 tokens on average, and a step's time is its tokens over the measured rate."""
    rates = {"dense": (52_200, 68_200), "MoE": (120_100, 156_200)}
    for (kind, (sft, dpo)), profiled in zip(rates.items(), (0.690, 0.286), strict=True):
        policy = f"model_name:'{folder / kind}',precision:bfloat16,max_total_sequence_length:2048"
        keys = f"policy={{{policy}}}", "cluster.gpus_per_node=1", micro_batches_of(16384)
        cases = ("sft", "H200", profiled), ("sft", "H100", 32 * 1152 / sft), ("dpo", "H100", 64 * 1152 / dpo)
        for name, gpu, seconds in cases:
            predicted = phases(gpu, 576, 576, f"{name}-glm5.2-tiny-1n0g-megatron", *keys)["training"]
            yield Row(f"{name.upper()}, {kind}", gpu, seconds, predicted, gpu == "H200")


def grpo_update() -> Iterator[Row]:
    for recomputes, seconds in (False, 0.868), (True, 1.0):
        predicted = phases("H200", 2048, 1024, MINI, micro_batches_of(10240), f"{RECOMPUTE}={recomputes}")
        yield Row(f"The mini's update{', recomputed' * recomputes}", "H200", seconds, predicted["training"])


def lora() -> Iterator[Row]:
    for name, lengths, times in ("5,800", (5800, 64), (0.631, 0.489)), ("2,048", (2048, 1024), (1.218, 0.938)):
        for ending, seconds in zip(("", "-lora"), times, strict=True):
            work = f"The mini's update{' with LoRA' * bool(ending)}, prompts of {name}"
            yield Row(work, "H100", seconds, phases("H100", *lengths, MINI + ending)["training"])


def grpo_step(folder: Path) -> Iterator[Row]:
    for kind, times in {"dense": (1.21, 0.94), "MoE": (1.09, 0.39)}.items():
        policy = f"model_name:'{folder / kind}',max_total_sequence_length:1280,generation:{{max_new_tokens:256}}"
        keys = f"policy={{{policy}}}", micro_batches_of(6 * 3072)
        predicted = phases("H200", 1024, 256, "grpo-smollm2-135m-1n1g-megatron", *keys)
        for phase, seconds in zip(("generation", "training"), times, strict=True):
            yield Row(f"GRPO's {phase}, {kind}", "H200", seconds, predicted[phase], phase == "generation")


def colocated_step() -> Iterator[Row]:
    predicted = phases("H200", 5800, 64, MINI, "policy.generation.backend=vllm")
    yield Row("The mini's generation", "H200", 0.26, predicted["generation"], True)
    yield Row("The mini's training, beside vLLM", "H200", 0.60, predicted["training"])


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for kind, sizes in MODELS.items():
            (folder / kind).mkdir()
            (folder / kind / "config.json").write_text(json.dumps(sizes))
        return [*offline_step(folder), *grpo_update(), *lora(), *grpo_step(folder), *colocated_step()]


if __name__ == "__main__":
    print("| Work | GPU | Measured, s | Predicted | Error | Fitted to it |\n|---|---|---|---|---|---|")
    for row in rows():
        times = f"{row.measured:.2f} | {row.predicted:.2f} | {row.predicted / row.measured - 1:+.0%}"
        print(f"| {row.work} | {row.gpu} | {times} | {'Yes' * row.was_fitted} |")
