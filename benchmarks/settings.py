"""Trying each combination of a benchmark's settings."""

import gc
import sys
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
        gc.collect()
        torch.cuda.empty_cache()
    return sorted(found, key=lambda own: own[0].seconds)
