"""A LoRA update against a full one, on the mini GLM-5.2 and one GPU, with the bytes that a refit moves.

    python benchmarks/lora.py

An update is the forward and backward passes over three groups of 8, and the optimizer's step. Its time counts only
after the check that a new adapter, whose B is 0, gives the log-probabilities of the full model.
"""

import gc
import time
from datetime import timedelta
from statistics import median

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl.config import load_config
from nemo_rl.data.packing import pack_sequences
from nemo_rl.planning.hardware import GIB, GPUS
from nemo_rl.planning.memory import estimate_memory
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.group import packing_of
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample
from nemo_rl.runtime.specs import policy_spec

MINI = "grpo-glm5.2-mini-1n1g-megatron"
SETTINGS = {
    "full": (MINI, []),
    "per expert": (f"{MINI}-lora", []),
    "shared outer": (f"{MINI}-lora", ["policy.megatron_cfg.peft.expert_layout=shared_outer"]),
}
SHAPES = {"the recipe's": (5800, 64), "2k + 1k": (2048, 1024)}  # the tokens of a prompt and of a response
REPEATS = 4


def samples_of(prompt: int, response: int) -> list[Sample]:
    rng = np.random.default_rng(0)
    prompts = rng.integers(150_000, size=(3, prompt), dtype=np.int32)
    return [
        Sample.scoring(own, rng.integers(150_000, size=response, dtype=np.int32)) for own in prompts for _ in range(8)
    ]


def measure(recipe: str, overrides: list[str]) -> dict:
    from nemo_rl.policy.trainer import Trainer

    config = load_config(recipe, overrides)
    spec = policy_spec(config, plan := make_plan(config))
    trainer, packing = Trainer(spec, torch.device("cuda", 0), timedelta(minutes=5)), packing_of(config.policy, True, 1)
    batches = {
        name: pack_sequences(samples_of(*shape), packing, 1)[0].micro_batches() for name, shape in SHAPES.items()
    }
    result = {"logprobs": np.concatenate(list(trainer.forward(batches["the recipe's"], Sampling()).logprobs.values()))}
    torch.cuda.reset_peak_memory_stats()
    for name, own in batches.items():
        seconds = []
        for step in range(1, REPEATS + 2):
            start = time.perf_counter()
            trainer.forward_backward(own, Sampling(), lambda targets: (-targets.logprobs.mean(), {}))
            assert trainer.step(step).grad_norm > 0
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        result[name] = median(seconds[1:])
    predicted = estimate_memory(config, plan, GPUS["H100"]).stages[0].phases["training"]
    return result | {
        "refit": 2 * sum(weight.size for weight in list(spec.weight_sets.values())[-1]),
        "peak": torch.cuda.max_memory_allocated(),
        "predicted": sum(size for part, size in predicted.items() if part not in ("overhead", "buffers")),
    }


if __name__ == "__main__":
    import_megatron()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    print(f"| On {torch.cuda.get_device_name()} | {' | '.join(SHAPES)} | Refit | Peak GiB (predicted) |")
    full = None
    for name, setting in SETTINGS.items():
        own = measure(*setting)
        gc.collect()
        torch.cuda.empty_cache()
        full = full or own
        np.testing.assert_allclose(own["logprobs"], full["logprobs"], atol=1e-3)
        cells = [f"{own[shape] * 1000:.0f} ms, {own[shape] / full[shape]:.2f}" for shape in SHAPES]
        cells += [f"{own['refit'] / 1e6:,.0f} MB, {own['refit'] / full['refit']:.1%}"]
        print(f"| {name} | {' | '.join(cells)} | {own['peak'] / GIB:.1f} ({own['predicted'] / GIB:.1f}) |", flush=True)
    dist.destroy_process_group()
