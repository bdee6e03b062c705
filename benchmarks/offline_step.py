"""SFT and DPO tokens per second on one GPU, against TRL's trainers on the same weights and rows.

    uv run --with liger-kernel==0.8.7 benchmarks/offline_step.py [--tiny] [--tokens N] [dense] [MoE]

The dense model is Qwen2.5-1.5B, and the MoE is four layers of Qwen3-30B-A3B, both with random weights. A step is 32
rows of random lengths, with AdamW's update. A pair's prompt counts twice on both sides. Neither side recomputes, and
DPO's reference log-probabilities are computed before the clock starts. TRL gets FlashAttention, and is tried with and
without Liger's kernels. Its SFT takes the largest padding-free batch that fits, which on an H200 is faster than packing
or smaller batches. Its DPO can only pad, and takes 4 pairs at a time, or 8 for the MoE. It has no float32 master
weights, which favours it.

A time counts only if the first step's loss and gradient norm agree on both sides. (DPO's first loss is ln 2 for any
model.) `--tiny` tries the script on a CPU, with tiny models, and its times mean nothing.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import torch
import torch.distributed as dist
from settings import free_memory, now
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PrinterCallback, TrainerCallback

from nemo_rl.config import Config, load_config
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.data.packing import pack_sequences
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.distributed.network import restrict_connections
from nemo_rl.losses.offline import DpoLoss, SftLoss
from nemo_rl.models.published import PUBLISHED
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.group import packing_of
from nemo_rl.records.pairs import paired
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample
from nemo_rl.runtime.specs import policy_spec

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--tiny", action="store_true")
parser.add_argument("models", nargs="*", default=["dense", "MoE"])
parser.add_argument("--tokens", type=int, default=16384, help="in a micro-batch of ours")
OPTIONS = parser.parse_args()
TINY = OPTIONS.tiny
DEVICE, PRECISION = (torch.device("cpu"), "float32") if TINY else (torch.device("cuda", 0), "bfloat16")
ROWS, LONGEST, STEPS = (8, 64, 3) if TINY else (32, 2048, 4)
MODELS = {"dense": PUBLISHED["Qwen/Qwen2.5-1.5B"], "MoE": PUBLISHED["Qwen/Qwen3-30B-A3B"] | {"num_hidden_layers": 4}}
PAIRS = {"dense": 4, "MoE": 8}  # in a micro-batch of TRL's
TINY_SIZES = {
    "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16,
    "num_key_value_heads": 2, "num_experts": 16, "moe_intermediate_size": 32, "vocab_size": 512, "eos_token_id": 0,
}  # fmt: skip
Rows = list[list[Sample]]  # a conversation is one sample, and a pair two


@dataclass(frozen=True)
class Result:
    seconds: float
    first_loss: float
    first_norm: float


def step_time(clock: list[float]) -> float:
    """Without the first step, which compiles kernels."""
    return median(end - start for start, end in pairwise(clock[1:]))


def write_model(sizes: dict, folder: str) -> int:
    """The result is the size of its vocabulary."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**{name: TINY_SIZES.get(name, own) if TINY else own for name, own in sizes.items()})
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=PRECISION).save_pretrained(folder)
    return config.vocab_size


def random_rows(vocabulary: int, responses: int) -> Rows:
    rng = np.random.default_rng(0)

    def tokens() -> np.ndarray:
        return rng.integers(1, vocabulary, size=rng.integers(LONGEST // 16, LONGEST // 2), dtype=np.int32)

    return [[Sample.scoring(prompt, tokens()) for _ in range(responses)] for prompt in (tokens() for _ in range(ROWS))]


def recipe(algorithm: str, folder: str, *overrides: str) -> Config:
    policy = f"model_name:'{folder}',random_init:false,precision:{PRECISION},max_total_sequence_length:{LONGEST}"
    keys = [f"policy={{{policy},tokenizer:{{name:bytes}}}}", f"cluster.gpus_per_node={int(not TINY)}"]
    keys += ["policy.megatron_cfg.optimizer.lr=1e-6", *["dpo.sft_loss_weight=0"] * (algorithm == "dpo")]
    return load_config(f"{algorithm}-glm5.2-tiny-1n0g-megatron", [*keys, *overrides])


def ours(algorithm: str, folder: str, rows: Rows) -> Result:
    from nemo_rl.policy.trainer import Trainer

    sizes = f"policy.sequence_packing={{train_mb_tokens:{OPTIONS.tokens},logprob_mb_tokens:{OPTIONS.tokens}}}"
    config = recipe(algorithm, folder, sizes, "policy.megatron_cfg.activation_checkpointing=false")
    trainer = Trainer(policy_spec(config, make_plan(config)), DEVICE, timedelta(minutes=5))

    def packed(samples: list[Sample]) -> list:
        return pack_sequences(samples, packing_of(config.policy, True, 1), 1)[0].micro_batches()

    if config.dpo:
        samples, loss = paired(rows), DpoLoss(config.dpo, len(rows))
        reference = trainer.forward(packed(samples), Sampling()).logprobs
        samples = [own.with_columns(reference=float(reference[n].mean())) for n, own in enumerate(samples)]
    else:
        samples = [sample for (sample,) in rows]
        loss = SftLoss(sum(len(sample.response) for sample in samples))
    clock, figures = [now()], []
    for step in range(1, STEPS + 1):
        statistics = trainer.forward_backward(packed(samples), Sampling(), loss).statistics
        figures.append((statistics["loss"], trainer.step(step).grad_norm))
        clock.append(now())
    return Result(step_time(clock), *figures[0])


def flash_attention(module, query, key, value, mask, scaling, cu_seq_lens_q=None, max_length_q=None, **unused):
    """torch's kernels, as `flash_attn` has no wheel. Padding is on the right, so causal attention needs no mask."""
    if cu_seq_lens_q is None:
        max_length_q = query.shape[2]
        cu_seq_lens_q = torch.arange(len(query) + 1, device=DEVICE) * max_length_q
    flat = (heads.transpose(1, 2).flatten(0, 1) for heads in (query, key, value))
    ends, longest = cu_seq_lens_q.int(), int(max_length_q)
    out = torch.ops.aten._flash_attention_forward(*flat, ends, ends, longest, longest, 0.0, True, False, scale=scaling)
    return out[0].unflatten(0, (len(query), -1)), None


def theirs(algorithm: str, folder: str, rows: Rows, pairs: int, liger: bool) -> Result:
    """With the largest micro-batch that fits."""
    for micro_batch in (pairs, pairs // 2) if algorithm == "dpo" else (ROWS, 16, 11, 8):
        try:
            return trl_steps(algorithm, folder, rows, micro_batch, liger)
        except torch.OutOfMemoryError:
            print(f"A micro-batch of {micro_batch} does not fit.", file=sys.stderr)
        free_memory()
    sys.exit("The GPU is too small.")


def trl_steps(algorithm: str, folder: str, rows: Rows, micro_batch: int, liger: bool) -> Result:
    import trl
    from datasets import Dataset

    class Clock(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            clock.append(now())

        on_step_end = on_train_begin

    class Tokenised(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *args):
            return dataset

    config, clock = recipe(algorithm, folder), []
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=PRECISION, attn_implementation="sdpa" if TINY else "fused"
    )
    for name, parameter in model.to(DEVICE).named_parameters():
        parameter.requires_grad_(".mlp.gate." not in name)  # as ours
    shared = {
        "max_steps": STEPS, "per_device_train_batch_size": micro_batch, "gradient_checkpointing": False,
        "gradient_accumulation_steps": ROWS,  # more than an epoch has, so that each step is all the rows
        "max_length": LONGEST, "router_aux_loss_coef": 0.0, "use_cpu": TINY, "bf16": not TINY, "learning_rate": 1e-6,
        "logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_liger_kernel": liger,
    }  # fmt: skip
    if config.dpo:
        columns = [{"prompt_ids": a.prompt, "chosen_ids": a.response, "rejected_ids": b.response} for a, b in rows]
        beta = config.dpo.reference_policy_kl_penalty
        build = partial(Tokenised, args=trl.DPOConfig(folder, beta=beta, precompute_ref_log_probs=True, **shared))
    else:
        columns = [
            {"input_ids": np.r_[own.prompt, own.response], "labels": np.r_[[-100] * len(own.prompt), own.response]}
            for (own,) in rows
        ]
        shared |= {"padding_free": True, "max_length": None}
        build = partial(trl.SFTTrainer, args=trl.SFTConfig(folder, **shared))
    data = Dataset.from_list([{name: ids.tolist() for name, ids in row.items()} for row in columns])
    tokenizer = Tokenizer(config.policy.tokenizer, None).hf
    trainer = build(model, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    first = trainer.state.log_history[0]
    return Result(step_time(clock), first["loss"], first["grad_norm"])


def compare(name: str, folder: str, data: dict[str, Rows]) -> None:
    def each(measure: Callable[..., Result], **settings) -> dict[str, Result]:
        results = {}
        for algorithm, rows in data.items():
            results[algorithm] = measure(algorithm, folder, rows, **settings)
            print(name, algorithm, measure.__name__, settings, results[algorithm], file=sys.stderr)
            free_memory()
        return results

    our_results = each(ours)
    # Liger comes last, as it patches transformers for good.
    peers = {liger: each(theirs, pairs=PAIRS[name], liger=liger) for liger in (False, True)[: 1 if TINY else 2]}
    for algorithm, own in our_results.items():
        tokens = sum(len(sample.prompt) + len(sample.response) for row in data[algorithm] for sample in row)
        print(f"{name} {algorithm}: {tokens / own.seconds:,.0f} tokens/s")
        for liger, results in peers.items():
            peer = results[algorithm]
            np.testing.assert_allclose(peer.first_loss, own.first_loss, rtol=1e-4 if TINY else 0.02)
            np.testing.assert_allclose(peer.first_norm, own.first_norm, rtol=1e-3 if TINY else 0.05)
            print(f"  {peer.seconds / own.seconds:.2f} times TRL's {tokens / peer.seconds:,.0f}{' with Liger' * liger}")


if __name__ == "__main__":
    restrict_connections(ClusterConfig())
    import_megatron()
    dist.init_process_group("gloo" if TINY else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    AttentionInterface.register("fused", flash_attention)
    if not TINY:
        from liger_kernel import set_impl

        set_impl("nvidia-triton")  # with its default kernels, in CuTe DSL, four steps did not end in a minute
    for kind in OPTIONS.models:
        with tempfile.TemporaryDirectory() as scratch:
            size = write_model(MODELS[kind], scratch)
            compare(kind, scratch, {"sft": random_rows(size, 1), "dpo": random_rows(size, 2)})
    dist.destroy_process_group()
