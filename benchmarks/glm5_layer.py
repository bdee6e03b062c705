"""One GLM-5 layer and its parts at their real widths, forward plus backward, beside their peers on the same GPU."""

import argparse
from importlib.metadata import version
from pathlib import Path

import torch
from glm5.comparisons import comparisons
from glm5.layers import build_layers
from glm5.measure import Outcome, compare, kernel_times
from glm5.megatron_layer import build_megatron_layer
from glm5.plot import plot

PARTS = ("layer", "attention", "indexer", "experts", "head", "choice")


def row(outcome: Outcome) -> str:
    peers = "; ".join(f"{name}: {measurement}" for name, measurement in outcome.peers.items())
    cells = outcome.name, f"{outcome.tokens:,}", outcome.ours, peers, f"{outcome.speed_up:.2f}x", outcome.target or ""
    return f"| {' | '.join(map(str, cells))} | {outcome.difference:.1e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--queued", type=int, default=1, help="passes to launch before waiting for the device")
    parser.add_argument("--profile", action="store_true", help="list our slowest kernels under each row")
    parser.add_argument("--plot", type=Path, help="write the speed-ups to this SVG file")
    arguments = parser.parse_args()

    packages = (f"{name} {version(name)}" for name in ("torch", "triton", "transformers", "megatron-core", "tilelang"))
    print(f"{torch.cuda.get_device_name()}, {', '.join(packages)}\n")
    torch.manual_seed(0)
    torch.compiler.set_stance("force_eager")  # neither side uses torch.compile
    layers, outcomes = build_layers(), []
    megatron = build_megatron_layer(layers)
    print("| Work | Tokens | Ours | Peers | Speed-up | Target | Difference |\n|---|---|---|---|---|---|---|")
    for part in arguments.parts:
        for comparison in comparisons(part, layers, megatron):
            outcomes.append(compare(comparison, arguments.queued))
            print(row(outcomes[-1]), flush=True)
            if arguments.profile:
                print(kernel_times(comparison.ours), flush=True)
    if arguments.plot:
        arguments.plot.write_text(plot(outcomes, torch.cuda.get_device_name()))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
