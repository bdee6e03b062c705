"""GLM-5's expert block, forward and backward, in bfloat16 and in FP8:  python benchmarks/fp8_experts.py [TOKENS ...]

A rank's 32 experts get 8 choices of each token. The time includes the permutations, SwiGLU, all quantising, and adding
the weights' gradients to their float32 sums, as in training.
"""

import sys
from functools import partial
from types import SimpleNamespace

import torch
from triton.testing import do_bench

from nemo_rl.kernels.fp8 import fp8_product
from nemo_rl.policy.compat.reduction import fuse_sum_over_micro_batches
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.moe_dispatch import run_experts
from nemo_rl.policy.layers.moe_experts import GroupedExperts

HIDDEN, SIZE, EXPERTS, CHOICES = 6144, 2048, 32, 8
LARGEST_ERROR = 0.08  # three products in a row, of operands with 3 bits of mantissa


def build() -> GroupedExperts:
    with torch.device("cuda"):
        experts = GroupedExperts(SimpleNamespace(count=EXPERTS, size=SIZE), HIDDEN, Mesh()).bfloat16()
    for weight in experts.parameters():
        weight.data.normal_(0, 0.02)
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    fuse_sum_over_micro_batches(SimpleNamespace(params_with_grad=list(experts.parameters())))
    return experts


def both_passes(experts: GroupedExperts, x, choices, weights, d_out) -> list[torch.Tensor]:
    x, weights = (tensor.detach().requires_grad_() for tensor in (x, weights))
    out = run_experts(x, choices, weights, experts, EXPERTS)
    out.backward(d_out)
    return [out.detach(), x.grad, weights.grad]


def compare(experts: GroupedExperts, tokens: int) -> str:
    x, d_out = torch.randn(2, tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
    weights, choices = torch.rand(tokens, EXPERTS, device="cuda").topk(CHOICES)
    run, times, results = partial(both_passes, experts, x, choices, weights, d_out), [], []
    for product in (None, fp8_product):
        experts.gate_up_proj.product = experts.down_proj.product = product
        sums = [weight.main_grad.zero_() for weight in experts.parameters()]
        results.append([*run(), *(total.clone() for total in sums)])
        times.append(do_bench(run, warmup=500, rep=1500, return_mode="median"))
    worst = max(
        float((ours - plain).float().norm() / plain.float().norm()) for plain, ours in zip(*results, strict=True)
    )
    assert worst < LARGEST_ERROR, f"FP8's outputs or gradients are {worst:.1%} from bfloat16's"
    return f"| {tokens:,} | {times[0]:.1f} | {times[1]:.1f} | {times[0] / times[1]:.2f}x | {worst:.1%} |"


if __name__ == "__main__":
    block = build()
    print(f"{torch.cuda.get_device_name()}\n| Tokens | bfloat16, ms | FP8, ms | Speed-up | Largest error |")
    for count in map(int, sys.argv[1:] or (2048, 8192, 16384)):
        print(compare(block, count), flush=True)
