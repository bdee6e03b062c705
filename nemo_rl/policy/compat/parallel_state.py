"""A second parallel layout in one process. Megatron keeps its process groups in a module's globals."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core import parallel_state


class ParallelState:
    """It starts as Megatron's does before `initialize_model_parallel`."""

    def __init__(self) -> None:
        current = {name: value for name, value in vars(parallel_state).items() if re.fullmatch("_[A-Z_]+", name)}
        self._values: dict[str, Any] = {name: {} if isinstance(own, dict) else None for name, own in current.items()}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        megatrons = vars(parallel_state)
        for name, value in self._values.items():
            self._values[name], megatrons[name] = megatrons[name], value
