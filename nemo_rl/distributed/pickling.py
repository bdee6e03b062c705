"""Cheaper ways to send a large argument to workers. The worker's method receives the value itself."""

import pickle
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import ray


def stored_once[T](value: T) -> T:
    """Puts a value that several workers get into Ray's object store."""
    return cast(T, ray.put(value)) if ray.is_initialized() else value


def pickled[T](value: T) -> T:
    """Pickles many small records quickly. Ray's pickler, which can also send functions, runs Python for each object."""
    return cast(T, _Pickled(value))


@dataclass(frozen=True)
class _Pickled:
    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        arrays: list[pickle.PickleBuffer] = []  # kept apart, so that Ray copies them just once
        data = pickle.dumps(self.value, 5, buffer_callback=arrays.append)
        return partial(pickle.loads, buffers=arrays), (data,)
