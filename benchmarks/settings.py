"""Timing a benchmark's settings, one after another on one GPU."""

import gc
import sys
import time
from collections.abc import Callable
from itertools import product

import torch


def measured[Result](measure: Callable[..., Result], **choices: tuple) -> list[tuple[Result, dict]]:
    """Each combination of the choices that fits, the fastest first."""
    found = []
    for values in product(*choices.values()):
        settings = dict(zip(choices, values, strict=True))
        try:
            found.append((measure(**settings), settings))
            print(*found[-1], file=sys.stderr)
        except torch.OutOfMemoryError:
            print(f"{settings} does not fit.", file=sys.stderr)
        free_memory()
    return sorted(found, key=lambda own: own[0].seconds)


def now() -> float:
    """The time once the GPU, if one is in use, has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
