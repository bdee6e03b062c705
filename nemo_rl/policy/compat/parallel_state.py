"""Several parallel layouts in one process. Megatron keeps its process groups in a module's globals."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core import parallel_state


def current_groups() -> dict[str, Any]:
    return {name: value for name, value in vars(parallel_state).items() if re.fullmatch("_[A-Z_]+", name)}


@contextmanager
def using_groups(groups: dict[str, Any] | None) -> Iterator[None]:
    """Swaps in an earlier `current_groups()`, or with None, the state before `initialize_model_parallel`."""
    before = current_groups()
    vars(parallel_state).update(groups or {name: {} if isinstance(v, dict) else None for name, v in before.items()})
    try:
        yield
    finally:
        vars(parallel_state).update(before)
