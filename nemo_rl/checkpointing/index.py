"""The index of a checkpoint's blocks. `index.jsonl` has their number, and then a line for each `Block`.

Each rank describes its own blocks, and the driver only sorts the lines. A reader finds a key by binary search.
"""

import json
import math
import mmap
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path

import xxhash

from nemo_rl.checkpointing.block import Block
from nemo_rl.checkpointing.checkpoint import DamagedCheckpoint
from nemo_rl.models.saved import INDEX, SUMMARY


@dataclass(frozen=True)
class RankFile:
    """A rank's file, as the rank describes it to the driver."""

    file: str
    size: int
    lines: bytes  # its lines of the index, sorted
    for_torch: bytes  # its part of torch's .metadata
    missing: dict[str, int]  # by key, the elements that other ranks must supply; negative if it supplies others'

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "RankFile":
        from nemo_rl.checkpointing import torch_dist  # the import takes seconds, and only a run that saves needs it

        missing = Counter[str]()
        for block in blocks:  # a tensor's first block stands for the whole
            missing[block.key] += (0 if any(block.offsets) else math.prod(block.shape)) - math.prod(block.sizes)
        lines = "".join(sorted(json.dumps(block) + "\n" for block in blocks)).encode()
        unsettled = {key: count for key, count in missing.items() if count}
        last = blocks[-1]
        return cls(last.file, last.start + last.length, lines, torch_dist.describe(blocks), unsettled)


def write_index(folder: Path, files: Sequence[RankFile]) -> None:
    """Runs on the driver, once every rank has written its file."""
    from nemo_rl.checkpointing import torch_dist

    missing = Counter[str]()
    for file in files:
        missing.update(file.missing)
    assert not any(missing.values()), "the ranks' pieces do not tile"
    lines = sorted(chain.from_iterable(file.lines.splitlines(keepends=True) for file in files))
    (folder / INDEX).write_bytes(text := b"".join([b"%d\n" % len(lines), *lines]))
    summary = {"checksum": xxhash.xxh3_64_hexdigest(text), "sizes": {file.file: file.size for file in files}}
    (folder / SUMMARY).write_text(json.dumps(summary))
    torch_dist.write_metadata(folder, [file.for_torch for file in files])


def read_index(folder: Path, only: Collection[str] | None) -> Mapping[str, list[Block]]:
    """Blocks by key. Without `only`, the whole index and each file's size are checked: the driver does that once."""
    try:
        if not (folder / SUMMARY).exists():
            by_key, sizes = _read_unsorted(folder / INDEX, (folder / INDEX).stat().st_ctime_ns)
            _check_sizes(folder, sizes if only is None else {})
            return by_key if only is None else {key: by_key[key] for key in only if key in by_key}
        if only is not None:
            with (folder / INDEX).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                index = _SortedIndex(mapped)
                return {key: blocks for key in only if (blocks := index.get(key))}
        text, summary = (folder / INDEX).read_bytes(), json.loads((folder / SUMMARY).read_bytes())
        if xxhash.xxh3_64_hexdigest(text) != summary["checksum"]:
            raise DamagedCheckpoint(f"{folder / INDEX} has the wrong checksum")
        _check_sizes(folder, dict(summary["sizes"]))
        return _SortedIndex(text)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DamagedCheckpoint(f"{folder} cannot be read ({error})") from None


class _SortedIndex(Mapping[str, list[Block]]):
    def __init__(self, text: bytes | mmap.mmap) -> None:
        self._text, self._start = text, text.find(b"\n", 0) + 1

    def __getitem__(self, key: str) -> list[Block]:
        prefix, blocks = f"[{json.dumps(key)},".encode(), []
        position = bisect_left(range(len(self._text)), prefix, lo=self._start, key=self._line_at)
        while (line := self._line_at(position)).startswith(prefix):
            blocks.append(Block(*json.loads(line)))
            position += len(line) + 1
        if not blocks:
            raise KeyError(key)
        return blocks

    def __iter__(self) -> Iterator[str]:
        quoted = dict.fromkeys(line[1 : line.index(b'",') + 1] for line in self._text[self._start :].splitlines())
        return map(json.loads, quoted)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _line_at(self, position: int) -> bytes:
        return self._text[self._text.rfind(b"\n", 0, position) + 1 : self._text.find(b"\n", position)]


@lru_cache(maxsize=1)  # a model's weights are looked up one at a time
def _read_unsorted(file: Path, changed_at: int) -> tuple[dict[str, list[Block]], dict[str, int]]:
    """The blocks by key, and the size that each file must have."""
    blocks, sizes = dict[str, list[Block]](), dict[str, int]()
    with file.open("rb") as index:
        missing = int(index.readline())
        for block in (Block(*json.loads(line)) for line in index):
            missing -= 1
            sizes[block.file] = max(sizes.get(block.file, 0), block.start + block.length)
            blocks.setdefault(block.key, []).append(block)
    if missing:
        raise DamagedCheckpoint(f"{index.name} is cut short")
    return blocks, sizes


def _check_sizes(folder: Path, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if (folder / name).stat().st_size < size:
            raise DamagedCheckpoint(f"{folder / name} is cut short")
