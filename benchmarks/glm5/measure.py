"""Timing our work beside its peers', once both are seen to compute the same thing."""

import statistics
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from settings import free_memory, now
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

# A token whose choice of expert flips is far off on either side, so the check is on the median token.
MOST_ERROR = 0.05
Work = Callable[[bool], Sequence[Tensor]]  # with or without the backward pass


@dataclass(frozen=True)
class Comparison:
    name: str
    tokens: int
    ours: Work
    peers: dict[str, Work]
    difference: Callable[[Tensor, Tensor], float] | None = None  # between results; by default, of the median row
    most_error: float = MOST_ERROR
    residuals: Sequence[Tensor] = ()  # a part of each result that would hide a difference in the rest


@dataclass(frozen=True)
class Measurement:
    forward: float
    milliseconds: float
    gibibytes: float  # at the peak, beyond what was there before

    def __str__(self) -> str:
        return f"{self.forward:.1f} and {self.milliseconds:.1f} ms, {self.gibibytes:.1f} GiB"


@dataclass(frozen=True)
class Outcome:
    name: str
    tokens: int
    ours: Measurement
    peers: dict[str, Measurement]
    failures: dict[str, str]  # of the other peers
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

    def work(backward: bool) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        if not backward:
            return [out.detach()]
        gradients = torch.autograd.grad(out, [*leaves, *(w for w in weights if w.requires_grad)], upstream)
        return [out.detach(), *gradients[: len(leaves)]]

    return work


def median_error(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = (tensor.reshape(len(tensor), -1).float() for tensor in (ours, theirs))
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).nanmedian())  # both may have rows of zeros


def milliseconds(work: Work, backward: bool, queued: int) -> float:
    """The median of 3 to 15 runs, each of `queued` passes from an idle device: as many as fill half a second."""
    seconds: list[float] = []
    while len(seconds) < 3 or (len(seconds) < 15 and sum(seconds) < 0.5):
        start = now()
        for _ in range(queued):
            work(backward)
        seconds.append(now() - start)
    return statistics.median(seconds) / queued * 1e3


def measure(work: Work, queued: int) -> Measurement:
    resident = torch.cuda.memory_allocated()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    times = milliseconds(work, False, queued), milliseconds(work, True, queued)
    return Measurement(*times, (torch.cuda.max_memory_allocated() - resident) / 2**30)


def sample(work: Work, residuals: Sequence[Tensor]) -> list[Tensor]:
    """Some thousands of rows of each result. This run also warms up."""
    results = work(True)
    if residuals:
        results = [result - residual for result, residual in zip(results, residuals, strict=True)]
    if not all(result.isfinite().all() for result in results):
        raise ValueError("a result is not finite")
    return [result[:: len(result) // 4096 | 1].clone() for result in results]


def compare(comparison: Comparison, queued: int = 1) -> Outcome:
    free_memory()
    expected, ours = sample(comparison.ours, comparison.residuals), measure(comparison.ours, queued)
    peers, failures, differences = {}, {}, [0.0]
    for name, work in comparison.peers.items():
        free_memory()
        try:
            found = list(map(comparison.difference or median_error, expected, sample(work, comparison.residuals)))
            if not all(difference <= comparison.most_error for difference in found):
                raise ValueError(f"it differs from ours by {max(found):.1e}")
            peers[name], differences = measure(work, queued), differences + found
        except Exception as error:  # it is reported in the row, and the other peers are still measured
            traceback.print_exc()
            failures[name] = f"FAILED, {type(error).__name__} {str(error).partition(chr(10))[0][:80]}"
    return Outcome(comparison.name, comparison.tokens, ours, peers, failures, max(differences))


def kernel_times(work: Work, most: int = 16) -> str:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        work(True)
        torch.cuda.synchronize()
    events = sorted(trace.key_averages(), key=lambda event: -event.device_time_total)
    lines = [f"{event.device_time_total / 1e3:9.2f} ms {event.count:5} x {event.key[:100]}" for event in events[:most]]
    return "\n".join([*lines, f"{sum(event.device_time_total for event in events) / 1e3:9.2f} ms in all kernels"])
