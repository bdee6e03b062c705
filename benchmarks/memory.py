"""The memory that `nemo-rl check` predicts for the policy, against what torch allocates on one GPU.

    python benchmarks/memory.py [SETTING ...]

Each setting runs in its own process: a pass without gradients, then two updates, on full-length random sequences.
The last columns add what is not a tensor, and compare the whole with what the driver reports for the process.
Under TP, PP, CP and EP two ranks share the GPU, and each has a row.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from itertools import batched

import numpy as np
import pynvml
import torch
import torch.distributed as dist

from nemo_rl.config import load_config
from nemo_rl.data.packing import pack_sequences
from nemo_rl.distributed.allocator import use_expandable_segments
from nemo_rl.distributed.network import LOOPBACK
from nemo_rl.models.model import read_model
from nemo_rl.planning.hardware import GIB, GPUS
from nemo_rl.planning.memory import CONTEXT, estimate_memory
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
TWO_RANKS, FIRST_STAGE = "cluster.ranks_per_gpu=2", "num_layers_in_first_pipeline_stage"
QWEN = "policy.model_name=Qwen/Qwen2.5-1.5B"
FLASH = ["policy.model_name=zai-org/GLM-4.7-Flash", "+policy.hf_config_overrides={num_hidden_layers:4}"]


def model(**sizes: int) -> str:
    return "+policy.hf_config_overrides={" + ",".join(f"{name}:{size}" for name, size in sizes.items()) + "}"


SMALL = model(vocab_size=16_384)  # so that the activations are a large part
SMALL_FLASH = model(vocab_size=16_384, num_hidden_layers=3, n_routed_experts=8)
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
    "small flash 8k, no recompute": (8192, [FLASH[0], SMALL_FLASH, KEEP]),
    "small flash 8k, no recompute, FP8": (8192, [FLASH[0], SMALL_FLASH, KEEP, f"{MEGATRON}.fp8_cfg.enabled=true"]),
    "glm 8k, LoRA on INT4": (8192, [SMALL, f"{MEGATRON}.peft={{enabled:true,base_precision:int4}}"]),
    "glm 8k, TP 2": (8192, [SMALL, TWO_RANKS, f"{MEGATRON}.tensor_model_parallel_size=2"]),
    "glm 8k, EP 2": (8192, [SMALL, TWO_RANKS, f"{MEGATRON}.expert_model_parallel_size=2"]),
    **{
        f"qwen 32k, CP 2, {comm}": (
            32_768,
            [QWEN, TWO_RANKS, f"{MEGATRON}={{context_parallel_size:2,cp_comm_type:{comm}}}"],
        )
        for comm in ("all_gather", "a2a", "p2p")
    },
    "glm 8k, PP 2": (8192, [SMALL, TWO_RANKS, f"{MEGATRON}={{pipeline_model_parallel_size:2,{FIRST_STAGE}:1}}"]),
}


def measure(name: str, rank: int, store: str) -> list[float]:
    """Predicted and measured bytes: of tensors in each phase, and of the process."""
    os.environ.update(LOOPBACK, NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1")
    use_expandable_segments()
    import_megatron()
    from nemo_rl.policy.trainer import Trainer

    length, overrides = SETTINGS[name]
    overrides = [f"policy.max_total_sequence_length={length}", *overrides]
    config = load_config("grpo-glm5.2-mini-1n1g-megatron", overrides)
    plan = make_plan(config, model=read_model(config.policy, use_published_sizes=True))
    policy, layout = config.policy, plan.policy
    predicted = estimate_memory(config, plan, GPUS["H100"]).stages[rank * len(layout.stages) // layout.ranks].phases

    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=layout.ranks)
    spec = PolicySpec(policy, plan.model, layout, None, seed=0, keeps_reference=False)
    trainer = Trainer(spec, torch.device("cuda", 0), timedelta(minutes=5))
    tokens = np.random.default_rng(0).integers(plan.model.architecture.vocab_size, size=length, dtype=np.int32)
    samples = [Sample.scoring(tokens[:1].copy(), tokens[1:]) for _ in layout.stages]  # so many are in flight
    batches = pack_sequences(samples, packing_of(policy, True, layout.token_multiple), 1)[0].micro_batches()
    sampling = Sampling(top_p=policy.generation.top_p)

    def update() -> None:
        for step in (1, 2):
            trainer.forward_backward(batches, sampling, lambda targets: (-targets.logprobs.mean(), {}))
            trainer.step(step)

    figures = []
    for phase, work in {"log-probabilities": lambda: trainer.forward(batches, sampling), "training": update}.items():
        torch.cuda.reset_peak_memory_stats()
        work()
        tensors = sum(size for part, size in predicted[phase].items() if part not in ("overhead", "buffers"))
        figures += [tensors, torch.cuda.max_memory_allocated()]
    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    used = next((own.usedGpuMemory for own in processes if own.pid == os.getpid()), np.nan)  # a container hides it
    figures += [tensors + predicted["training"]["overhead"] - CONTEXT, used]  # no engine is beside it
    dist.barrier()
    dist.destroy_process_group()
    return figures


def rows(name: str) -> Iterator[str]:
    ranks, context = 1 + (TWO_RANKS in SETTINGS[name][1]), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        for figures in pool.map(measure, [name] * ranks, range(ranks), [f"{folder}/store"] * ranks):
            cells = (
                f"{ours / GIB:.1f} | {real / GIB:.1f} | {ours / real - 1:+.1%}" for ours, real in batched(figures, 2)
            )
            yield f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Setting |", *(f"{own} | Measured | Error |" for own in ("Log-probabilities", "Training", "The process")))
    for setting in sys.argv[1:] or SETTINGS:
        print(*rows(setting), sep="\n", flush=True)
