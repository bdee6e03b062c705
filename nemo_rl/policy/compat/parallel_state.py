"""Several parallel layouts in one process. Megatron keeps its process groups in a module's globals."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from megatron.core import parallel_state


@dataclass(frozen=True)
class ParallelState:
    values: dict[str, Any]

    @classmethod
    def current(cls) -> "ParallelState":
        return cls({name: value for name, value in vars(parallel_state).items() if re.fullmatch("_[A-Z_]+", name)})

    @classmethod
    def blank(cls) -> "ParallelState":
        """As it is before `initialize_model_parallel`."""
        return cls({name: {} if isinstance(own, dict) else None for name, own in cls.current().values.items()})

    @contextmanager
    def in_use(self) -> Iterator[None]:
        before = self.current()
        vars(parallel_state).update(self.values)
        try:
            yield
        finally:
            vars(parallel_state).update(before.values)
