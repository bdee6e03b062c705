"""One GLM-5 layer and its parts at their real widths, beside their peers on the same GPU.

    uv pip install --no-deps sonic-moe==0.1.2.post1
    uv run --no-sync benchmarks/glm5_layer.py

A cell has the forward pass, forward plus backward, and the peak memory. The peer's layer is built from the fastest
kernel for each part at each length. A peer that fails, or disagrees with us, is named in its row and does not count.
Without a GPU, the script tries itself on the tiny GLM-5.2 with plain torch as the peer, and its times mean nothing.
"""

import argparse
from importlib.metadata import version
from pathlib import Path

import torch
from glm5.comparisons import ON_GPU, Comparisons
from glm5.layers import build_layers
from glm5.measure import Outcome, compare, kernel_times
from glm5.plot import plot

PARTS = ("indexer", "attention", "experts", "layer", "shard", "head", "choice")
TOKENS = (2048, 8192, 16_384, 65_536) if ON_GPU else (16, 64)


def row(outcome: Outcome) -> str:
    peers = "; ".join(f"{name}: {result}" for name, result in (outcome.peers | outcome.failures).items())
    speed_up = f"{outcome.speed_up:.2f}x" if outcome.peers else "no peer"
    return f"| {outcome.name} | {outcome.tokens:,} | {outcome.ours} | {peers} | {speed_up} | {outcome.difference:.1e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:-2])
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--tilelang", action="store_true", help="add Megatron 0.21's layer and its TileLang kernels")
    parser.add_argument("--queued", type=int, default=1, help="passes to launch before waiting for the device")
    parser.add_argument("--profile", action="store_true", help="list our slowest kernels under each row")
    parser.add_argument("--plot", type=Path, help="write the speed-ups to this SVG file")
    arguments = parser.parse_args()
    if "layer" in arguments.parts and not set(PARTS[:3]) <= set(arguments.parts):
        parser.error(f"the layer's peer is built from the fastest parts, so add {', '.join(PARTS[:3])}")

    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(f"{device}, {', '.join(f'{name} {version(name)}' for name in ('torch', 'triton', 'transformers'))}\n")
    torch.manual_seed(0)
    torch.compiler.set_stance("force_eager")  # neither side uses torch.compile
    layers, megatron, outcomes = build_layers(), None, []
    if arguments.tilelang:
        from glm5.megatron_layer import build_megatron_layer

        megatron = build_megatron_layer(layers)
    print("| Work | Tokens | Ours | Peers | Speed-up | Difference |\n|---|---|---|---|---|---|")
    for part in (own for own in PARTS if own in arguments.parts):
        for tokens in arguments.tokens:
            for comparison in Comparisons(layers, megatron, outcomes).of(part, tokens):
                outcomes.append(compare(comparison, arguments.queued))
                print(row(outcomes[-1]), flush=True)
                if arguments.profile:
                    print(kernel_times(comparison.ours), flush=True)
    if arguments.plot:
        arguments.plot.write_text(plot(outcomes, device))
    if megatron:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
