"""Importing large libraries quickly, and without the optional packages that they would pick up by themselves."""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def hiding(packages: Iterable[str]) -> Iterator[None]:
    """Makes importing these packages fail inside the block, unless they are loaded already."""
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextmanager
def importing() -> Iterator[None]:
    """Pauses garbage collection, which finds nothing in modules and takes a quarter of the time of torch's import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
