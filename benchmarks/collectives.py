"""The share of each collective's time that overlaps computation, read from profiler traces of two ranks.

    python benchmarks/collectives.py [--nccl] [--traces FOLDER] [SETTING ...]

Each setting runs twice: with its overlap, and with every collective awaited as soon as it is launched. The gradients of
the second update must agree bit for bit before any figure is printed. The trace covers one optimizer step and the next
forward and backward pass, on rank 0.

Over gloo, the ranks are CPU processes with a small model. With --nccl they use a GPU each, or share one. A collective's
time includes its wait for the other rank, and ranks that share a GPU take turns on it, so only a GPU for each rank
gives the shares of a real run.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl.distributed.network import LOOPBACK
from nemo_rl.policy.layers import collectives

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron
from tests.support.training import SAMPLING, Rank, WeightedLoss, whole

SETTINGS = {  # the model, and its layout
    "DP 2": ("grouped", {}),
    "EP 2": ("latent", {"ep": 2}),
    "EP 2, allgather": ("latent", {"ep": 2, "moe_token_dispatcher_type": "allgather"}),
    "CP 2, latent": ("latent", {"cp": 2}),
    "CP 2": ("grouped", {"cp": 2}),
    "CP 2, p2p": ("grouped", {"cp": 2, "cp_comm_type": "p2p"}),
    "CP 2, a2a": ("grouped", {"cp": 2, "cp_comm_type": "a2a"}),
    "activation offloading": ("grouped", {"fine_grained_activation_offloading": "true"}),
}
IN_LAYERS = ("expert dispatch", "expert combine", "key gather", "key ring", "tokens for heads", "heads for tokens")
LABELS = ("gradient reduction", "parameter gathering", "activation offload", "activation reload", *IN_LAYERS)
LABELS += tuple(f"{label}, backward" for label in IN_LAYERS)
DDP = "distributed_data_parallel_config"
BLOCKING = {f"{DDP}.overlap_grad_reduce": "false", f"{DDP}.overlap_param_gather": "false"}
BLOCKING |= {"fine_grained_activation_offloading": "false"}
# What gloo runs for each of torch's collectives, by a part of its name.
GLOO = {"alltoall": "all_to_all", "allgather": "all_gather", "allreduce": "all_reduce", "reduce_scatter": "all_reduce"}
Event = dict[str, Any]


class Sizes(NamedTuple):
    hidden: int
    head_dim: int
    tokens: int  # about so many in a micro-batch
    precision: str


def model_config(kind: str, sizes: Sizes) -> dict[str, Any]:
    hidden, dim = sizes.hidden, sizes.head_dim
    config = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": 4, "vocab_size": 512}
    config |= {"num_attention_heads": hidden // dim, "max_position_embeddings": 4 * sizes.tokens, "eos_token_id": 1}
    config |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": False}
    config |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    if kind == "grouped":
        family = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
        return config | family | {"num_key_value_heads": 4, "head_dim": dim}
    return config | {
        "model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"], "q_lora_rank": hidden // 2,
        "kv_lora_rank": hidden // 4, "qk_nope_head_dim": dim // 2, "qk_rope_head_dim": dim // 2, "v_head_dim": dim,
        "n_routed_experts": 8, "num_experts_per_tok": 4, "n_shared_experts": 1, "moe_intermediate_size": hidden // 2,
        "first_k_dense_replace": 1, "num_nextn_predict_layers": 0,
    }  # fmt: skip


class Blocking(collectives.Collective):
    def __init__(self, work: Any, source: torch.Tensor, result: torch.Tensor) -> None:
        work.wait()
        super().__init__(mock.Mock(), source, result)


def second_gradients(device: torch.device, overrides: list[str], tokens: int, trace: Path | None) -> list[Any]:
    """Without a trace to write, the layers' collectives block."""
    rank = Rank(device, overrides)
    samples = rank.samples(0, groups=5, group_size=2, longest_prompt=tokens)
    batches, loss, trainer = rank.share(samples), WeightedLoss(100), rank.trainer
    with nullcontext() if trace else mock.patch.object(collectives, "Collective", Blocking):
        trainer.forward_backward(batches, SAMPLING, loss, is_last=True)
        torch.get_device_module(device).synchronize()  # the trace has no kernel without its launch
        with torch.profiler.profile() if trace and dist.get_rank() == 0 else nullcontext() as profiler:
            trainer.step(1, waits=False)
            trainer.forward_backward(batches, SAMPLING, loss, is_last=True)
            trainer.optimizer.reduce_gradients()
            torch.get_device_module(device).synchronize()
    if profiler:
        profiler.export_chrome_trace(str(trace))
    return rank.gradients()


def launches(events: list[Event]) -> Iterator[tuple[Event, Event]]:
    """Each launch on the host, with what it ran beside the computation: a GPU's kernel or copy, or gloo's work."""
    on_device = [own for own in events if own["cat"] in ("kernel", "gpu_memcpy")]
    if on_device:
        calls = {own["args"].get("correlation"): own for own in events if own["cat"] in ("cuda_runtime", "cuda_driver")}
        for own in on_device:
            if "nccl" in own["name"].lower() or "Pinned" in own["name"]:
                yield calls[own["args"]["correlation"]], own
        return
    for kind in set(GLOO.values()):  # gloo starts its work in the order of the launches
        parts = [part for part, own in GLOO.items() if own == kind]
        calls = [own for own in events if own["name"].startswith("c10d::") and any(p in own["name"] for p in parts)]
        yield from zip(calls, (own for own in events if own["name"] == f"gloo:{kind}"), strict=True)


def computation(events: list[Event]) -> list[Event]:
    kernels = [own for own in events if own["cat"] == "kernel" and "nccl" not in own["name"].lower()]
    threads = {own["tid"] for own in events if own["name"].startswith("c10d::")}  # and not gloo's own copies
    return kernels or [own for own in events if own["name"].startswith("aten::") and own["tid"] in threads]


def elapsed(events: Iterable[Event]) -> float:
    """The time in which at least one of the events runs."""
    starts, stops = np.array(sorted((own["ts"], own["ts"] + own["dur"]) for own in events)).T
    reached = np.maximum.accumulate(stops)
    return float((reached - np.maximum(starts, np.append(starts[0], reached[:-1]))).sum())


def shares(trace: Path) -> Iterator[tuple[str, int, float, float]]:
    """Each label's launches, their milliseconds, and the share of those in which something computes too."""
    events = [own for own in json.loads(trace.read_text())["traceEvents"] if own.get("ph") == "X"]
    events.sort(key=lambda own: own["ts"])
    labels = [own for own in events if own["cat"] == "user_annotation" and own["name"] in LABELS]
    by_label, computing = defaultdict(list), computation(events)
    for call, work in launches(events):
        for label in labels:
            if label["ts"] <= call["ts"] <= label["ts"] + label["dur"]:
                by_label[label["name"]].append(work)
    for label in filter(by_label.get, LABELS):
        time = elapsed(own := by_label[label])
        yield label, len(own), time / 1000, (time + elapsed(computing) - elapsed([*own, *computing])) / time


def run(names: list[str], device: str, folder: Path) -> None:
    sizes = Sizes(2048, 128, 16_384, "bfloat16") if device == "nccl" else Sizes(256, 32, 384, "float32")
    common = [
        f"policy.precision={sizes.precision}",
        "policy.max_grad_norm=null",
    ]  # a norm's last bits follow the buckets
    common += [f"policy.max_total_sequence_length={sizes.tokens + 16}", *megatron(**{"optimizer.lr": 1e-4})]
    common += [f"policy.sequence_packing={{train_mb_tokens:{sizes.tokens + 32},logprob_mb_tokens:{sizes.tokens + 32}}}"]
    common += megatron(**{f"{DDP}.bucket_size": 4 * sizes.hidden**2})
    jobs, traces = {}, {name: folder / f"{name.replace(',', '').replace(' ', '_')}.json" for name in names}
    for name in names:
        kind, layout = SETTINGS[name]
        (folder / kind).mkdir(parents=True, exist_ok=True)
        (folder / kind / "config.json").write_text(json.dumps(model_config(kind, sizes)))
        overrides = [f"policy.model_name={folder / kind}", *common, *megatron(**layout)]
        jobs[name, True] = second_gradients, overrides, sizes.tokens, traces[name]
        jobs[name, False] = second_gradients, overrides + megatron(**BLOCKING), sizes.tokens, None
    results = on_ranks(2, jobs, device)
    for name in names:
        ours, expected = whole(results.pop((name, True))), whole(results.pop((name, False)))
        if changed := [key for key in expected if not torch.equal(ours[key], expected[key])]:
            raise SystemExit(f"{name}: overlap changed {len(changed)} gradients, among them {changed[0]}'s.")
    print("| Setting | Collective | Launches | ms | Overlapped |\n|---|---|---|---|---|")
    for name in names:
        for label, count, milliseconds, share in shares(traces[name]):
            print(f"| {name} | {label} | {count} | {milliseconds:.1f} | {share:.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*", choices=SETTINGS, metavar="SETTING", help="; ".join(SETTINGS))
    parser.add_argument("--nccl", action="store_true", help="run on GPUs")
    parser.add_argument("--traces", type=Path, help="keep the traces in this folder")
    arguments = parser.parse_args()
    os.environ.update(LOOPBACK)
    with tempfile.TemporaryDirectory() as temporary:
        device = "nccl" if arguments.nccl else "cpu"
        run(arguments.settings or list(SETTINGS), device, (arguments.traces or Path(temporary)).resolve())
