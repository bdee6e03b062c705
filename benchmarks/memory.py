"""The memory that `nemo-rl check` predicts for the policy, against what torch allocates on one GPU.

    python benchmarks/memory.py [SETTING ...]

Each setting runs in its own process: a pass without gradients, then two updates, on full-length random sequences.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl.config import load_config
from nemo_rl.data.packing import pack
from nemo_rl.models.model import read_model
from nemo_rl.planning.hardware import GIB, GPUS
from nemo_rl.planning.memory import estimate_memory
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.group import packing_of
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample

MEGATRON = "policy.megatron_cfg"
KEEP = f"{MEGATRON}.activation_checkpointing=false"
SELECTIVE = f"{MEGATRON}.recompute_granularity=selective"
OFFLOAD = f"{MEGATRON}.optimizer={{optimizer_cpu_offload:true,optimizer_offload_fraction:1}}"
HALF_OFFLOAD = f"{MEGATRON}.optimizer={{optimizer_cpu_offload:true,optimizer_offload_fraction:0.5}}"
TO_HOST = f"{MEGATRON}.fine_grained_activation_offloading=true"
BF16_GRADIENTS = f"{MEGATRON}.distributed_data_parallel_config.grad_reduce_in_fp32=false"
QWEN = "policy.model_name=Qwen/Qwen2.5-1.5B"
FLASH = ["policy.model_name=zai-org/GLM-4.7-Flash", "+policy.hf_config_overrides={num_hidden_layers:4}"]


def model(**sizes: int) -> str:
    return "+policy.hf_config_overrides={" + ",".join(f"{name}:{size}" for name, size in sizes.items()) + "}"


SMALL = model(vocab_size=16_384)  # so that the activations are a large part
SETTINGS = {  # the length of a sequence, and overrides of the mini GLM-5.2 recipe, which recomputes every layer
    "glm 2k": (2048, []),
    "glm 8k, half offloaded": (8192, [HALF_OFFLOAD]),
    "glm 16k, no recompute, offloaded": (16_384, [SMALL, KEEP, OFFLOAD]),
    "glm 32k, offloaded": (32_768, [SMALL, OFFLOAD]),
    "glm 16k, selective": (16_384, [SMALL, SELECTIVE]),
    "glm 8k, 32 experts": (8192, [model(vocab_size=16_384, n_routed_experts=32, num_experts_per_tok=8)]),
    "glm 16k, activations on the host": (16_384, [SMALL, KEEP, TO_HOST]),
    "flash 32k, no recompute": (32_768, [*FLASH, KEEP]),
    "flash 16k, MTP": (16_384, [*FLASH, f"{MEGATRON}={{mtp_num_layers:1,mtp_loss_scaling_factor:0.1}}"]),
    "qwen 8k, no recompute": (8192, [QWEN, KEEP]),
    "qwen 32k, offloaded": (32_768, [QWEN, OFFLOAD]),
    "qwen 4k, top-p, bf16 gradients": (4096, [QWEN, "policy.generation.top_p=0.9", BF16_GRADIENTS]),
}


def measure(name: str) -> str:
    import_megatron()
    from nemo_rl.policy.trainer import Trainer

    length, overrides = SETTINGS[name]
    config = load_config("grpo-glm5.2-mini-1n1g-megatron", [f"policy.max_total_sequence_length={length}", *overrides])
    policy = config.policy
    plan = make_plan(config, model=read_model(policy, from_memory=True))
    predicted = estimate_memory(config, plan, GPUS["H100"]).stages[0].phases

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    spec = PolicySpec(policy, plan.model, plan.policy, None, seed=0, keeps_reference=False)
    trainer = Trainer(spec, torch.device("cuda", 0), timedelta(minutes=5))
    tokens = np.random.default_rng(0).integers(plan.model.architecture.vocab_size, size=length, dtype=np.int32)
    (batches,) = pack([Sample(tokens[:1], tokens[1:], np.ones(length - 1, bool))], packing_of(policy, True, 1), 1)
    sampling = Sampling(top_p=policy.generation.top_p)

    def update() -> None:
        for step in (1, 2):
            trainer.forward_backward(batches, sampling, lambda targets: (-targets.logprobs.mean(), {}))
            trainer.step(step)

    cells = [name]
    for phase, work in {"log-probabilities": lambda: trainer.forward(batches, sampling), "training": update}.items():
        torch.cuda.reset_peak_memory_stats()
        work()
        tensors = sum(size for part, size in predicted[phase].items() if part not in ("overhead", "buffers"))
        measured = torch.cuda.max_memory_allocated()
        cells += [f"{tensors / GIB:.1f}", f"{measured / GIB:.1f}", f"{tensors / measured - 1:+.1%}"]
    cells += [f"{predicted['training']['activations'] / GIB:.1f}", f"{torch.cuda.max_memory_reserved() / GIB:.1f}"]
    dist.destroy_process_group()
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Setting | Log-probabilities | Measured | Error | Training | Measured | Error | Activations | Reserved |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for row in pool.map(measure, sys.argv[1:] or SETTINGS):
            print(row, flush=True)
