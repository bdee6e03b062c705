"""Timing our work beside its peers', once both are seen to compute the same thing."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

# A token whose choice of expert flips is far off on either side, so the check is on the median token.
MOST_ERROR = 0.05
Work = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Comparison:
    name: str
    tokens: int
    target: float | None  # the speed-up that is aimed for
    ours: Work
    peers: dict[str, Work]
    difference: Callable[[Tensor, Tensor], float] | None = None  # between results; by default, of the median row
    most_error: float = MOST_ERROR
    residuals: Sequence[Tensor] = ()  # a part of each result that would hide a difference in the rest


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    gibibytes: float  # at the peak, beyond what was there before

    def __str__(self) -> str:
        return f"{self.milliseconds:.1f} ms, {self.gibibytes:.1f} GiB"


@dataclass(frozen=True)
class Outcome:
    name: str
    tokens: int
    target: float | None
    ours: Measurement
    peers: dict[str, Measurement]  # those that had the memory
    difference: float

    @property
    def best(self) -> str:
        return min(self.peers, key=lambda name: self.peers[name].milliseconds)

    @property
    def speed_up(self) -> float:
        return self.peers[self.best].milliseconds / self.ours.milliseconds


def backward_of(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor], upstream: Tensor
) -> Work:
    """Forward plus backward. Every gradient is computed, and the output and the inputs' are compared."""

    def work() -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        gradients = torch.autograd.grad(out, [*leaves, *(w for w in weights if w.requires_grad)], upstream)
        return [out.detach(), *gradients[: len(leaves)]]

    return work


def median_error(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = (tensor.reshape(len(tensor), -1).float() for tensor in (ours, theirs))
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).nanmedian())  # both may have rows of zeros


def measure(work: Work, queued: int) -> Measurement:
    """The median of 3 to 15 runs, each of `queued` passes from an idle device: as many as fill half a second."""
    seconds: list[float] = []
    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    while len(seconds) < 3 or (len(seconds) < 15 and sum(seconds) < 0.5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(queued):
            work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() - resident
    return Measurement(statistics.median(seconds) / queued * 1e3, peak / 2**30)


def sample(work: Work, residuals: Sequence[Tensor]) -> list[Tensor]:
    """Some thousands of rows of each result. This run also warms up."""
    results = work()
    if residuals:
        results = [result - residual for result, residual in zip(results, residuals, strict=True)]
    if not all(result.isfinite().all() for result in results):
        sys.exit("A result is not finite.")
    return [result[:: len(result) // 4096 | 1].clone() for result in results]


def compare(comparison: Comparison, queued: int = 1) -> Outcome:
    torch.cuda.empty_cache()
    expected, ours, peers, differences = (
        sample(comparison.ours, comparison.residuals),
        measure(comparison.ours, queued),
        {},
        [],
    )
    for name, work in comparison.peers.items():
        torch.cuda.empty_cache()
        try:
            found = list(map(comparison.difference or median_error, expected, sample(work, comparison.residuals)))
            if not all(difference <= comparison.most_error for difference in found):
                sys.exit(f"{comparison.name} at {comparison.tokens} tokens: {name} differs from ours by {found}.")
            peers[name], differences = measure(work, queued), differences + found
        except torch.OutOfMemoryError:
            print(f"{comparison.name} at {comparison.tokens} tokens: {name} ran out of memory.", file=sys.stderr)
    return Outcome(comparison.name, comparison.tokens, comparison.target, ours, peers, max(differences))


def kernel_times(work: Work, most: int = 16) -> str:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        work()
        torch.cuda.synchronize()
    events = sorted(trace.key_averages(), key=lambda event: -event.device_time_total)
    lines = [f"{event.device_time_total / 1e3:9.2f} ms {event.count:5} x {event.key[:100]}" for event in events[:most]]
    return "\n".join([*lines, f"{sum(event.device_time_total for event in events) / 1e3:9.2f} ms in all kernels"])
