"""Keeping a library from the optional packages that it would pick up by itself."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def hiding(packages: Iterable[str]) -> Iterator[None]:
    """Inside, importing one of them fails, unless it is loaded already."""
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
