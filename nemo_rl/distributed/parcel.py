"""Many small records in one message to a worker."""

import pickle
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Parcel:
    """Arrives as its contents. Ray's own pickler, which can send functions, runs Python for every object it meets."""

    contents: Any

    def __reduce__(self) -> tuple[Any, ...]:
        arrays: list[pickle.PickleBuffer] = []  # kept apart, so that Ray copies them just once
        return _unwrap, (pickle.dumps(self.contents, 5, buffer_callback=arrays.append), arrays)


def _unwrap(pickled: bytes, arrays: list[Any]) -> Any:
    return pickle.loads(pickled, buffers=arrays)
