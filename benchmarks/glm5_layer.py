"""One GLM-5 layer at its real widths, forward plus backward, beside transformers' on the same GPU.

Usage: python benchmarks/glm5_layer.py [TOKENS ...]
Both sides have the same bfloat16 weights, 32 experts of which a token takes 8, and a frozen router and indexer.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from nemo_rl.config import load_config
from nemo_rl.config.paths import locate
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.model import Model, describe
from nemo_rl.policy.layers.decoder import Blueprint, DecoderLayer
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.rows import Rows
from nemo_rl.records.micro_batch import MicroBatch, Segment

DEVICE = torch.device("cuda")
ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 32, "num_experts_per_tok": 8}
# A row whose choice of expert flips is far off on either side, so the check is on the median row.
MOST_ERROR = 0.05
Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    gibibytes: float
    out: Tensor
    gradient: Tensor


def build() -> tuple[Model, nn.Module, DecoderLayer]:
    stored = json.loads(locate("examples/models/glm5.2-mini/config.json").read_text())
    model = describe(HfConfig(stored, ONE_LAYER | {"vocab_size": 8}), "transformers", {})
    with DEVICE:
        peer = AutoModel.from_config(AutoConfig.for_model(**model.hf_config), dtype=torch.bfloat16).train()
    peer.norm = nn.Identity()
    config = load_config("grpo-glm5.2-mini-1n1g-megatron", ["policy.megatron_cfg.activation_checkpointing=false"])
    blueprint = Blueprint(model.architecture, config.policy.megatron_cfg, Mesh(), torch.bfloat16, DEVICE)
    ours, theirs = blueprint.build(DecoderLayer, blueprint, 0), peer.layers[0].state_dict()
    for name, parameter in ours.named_parameters():
        sources = [w.name.removeprefix("model.layers.0.") for w in model.weights if w.parameter == name]
        sources = [name.removesuffix(".weight")] if ".experts." in name else sources
        parameter.data.copy_(torch.cat([theirs[source] for source in sources]))
    for name, parameter in [*ours.named_parameters(), *peer.named_parameters()]:
        parameter.requires_grad_("indexer" not in name and "mlp.gate." not in name)
    return model, peer, ours


def measure(module: nn.Module, layer: Layer, x: Tensor, upstream: Tensor) -> Measurement | None:
    """The median of 5 runs after 2 to warm up, or None when memory runs out."""
    seconds = []
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    try:
        for _ in range(7):
            module.zero_grad()
            leaf = x.detach().requires_grad_()
            torch.cuda.synchronize()
            start = time.perf_counter()
            out = layer(leaf)
            out.backward(upstream)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    except torch.OutOfMemoryError:
        return None
    finally:
        module.zero_grad()
    assert leaf.grad is not None
    peak = (torch.cuda.max_memory_allocated() - resident) / 2**30
    return Measurement(statistics.median(seconds[2:]) * 1e3, peak, out.detach() - x, leaf.grad - upstream)


def median_error(ours: Tensor, theirs: Tensor) -> float:
    return float(((ours - theirs).float().norm(dim=1) / theirs.float().norm(dim=1)).median())


def compare(model: Model, peer: nn.Module, layer: DecoderLayer, tokens: int) -> str:
    x, upstream = torch.randn(2, tokens, model.architecture.hidden_size, device=DEVICE, dtype=torch.bfloat16)
    positions, none = np.arange(tokens, dtype=np.int32), np.zeros(0, np.int64)
    batch = MicroBatch(positions, positions, (Segment(0, tokens),), none, positions[:0], none, (), {})
    ours = measure(
        layer, lambda x: layer.transform(x, Rows(batch, model.architecture.rope, Mesh(), DEVICE)), x, upstream
    )
    if ours is None or not (ours.out.isfinite().all() and ours.gradient.isfinite().all()):
        sys.exit(f"At {tokens} tokens our layer ran out of memory, or is not finite.")
    rivals = []
    for experts in ("grouped_mm", "eager"):
        peer.set_experts_implementation(experts)
        rivals.append(measure(peer, lambda x: peer(inputs_embeds=x[None], use_cache=False)[0][0], x, upstream))
    row = f"| {tokens:,} | {ours.milliseconds:.1f} ms, {ours.gibibytes:.1f} GiB |"
    if not any(rivals):
        return f"{row} out of memory | | |"
    best = min(filter(None, rivals), key=lambda rival: rival.milliseconds)
    errors = median_error(ours.out, best.out), median_error(ours.gradient, best.gradient)
    if max(errors) > MOST_ERROR:
        sys.exit(f"At {tokens} tokens the layers disagree: {errors}.")
    ratio = best.milliseconds / ours.milliseconds
    row += f" {best.milliseconds:.1f} ms, {best.gibibytes:.1f} GiB |"
    return f"{row} {ratio:.2f}x | {errors[0]:.3f}, {errors[1]:.3f} |"


if __name__ == "__main__":
    torch.manual_seed(0)
    built = build()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Tokens | Ours | transformers | Speed-up | Difference in output, gradient |\n|---|---|---|---|---|")
    for count in map(int, sys.argv[1:] or (2048, 8192, 32768)):
        print(compare(*built, count), flush=True)
