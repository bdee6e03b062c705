"""Changing an environment variable, or a name in another library's module, for the length of a block."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager


@contextmanager
def overriding[T](mapping: MutableMapping[str, T], key: str, value: T) -> Iterator[None]:
    before = mapping.get(key)
    mapping[key] = value
    try:
        yield
    finally:
        if before is None:
            del mapping[key]
        else:
            mapping[key] = before
