"""Checkpoints where a node does not see another's writes, as on Modal's volumes.

The ranks then write to their own node's disk, and the driver fetches the files. It is thus the only writer of the
checkpoint folder, and a checkpoint still appears whole or not at all.
"""

import asyncio
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl.distributed.network import staging_folder

_CHUNK_BYTES = 64 << 20


class Staging:
    """For one checkpoint's draft. Without a staging folder, the ranks write straight into the draft."""

    def __init__(self, draft: Path) -> None:
        root = staging_folder() if ray.is_initialized() else None
        self._draft, self._staged = draft, root / draft.name if root else draft
        self._nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]] if root else []

    async def folder_for(self, folder: Path) -> Path:
        """Where the ranks write what belongs in this folder of the draft."""
        staged = self._staged / folder.relative_to(self._draft)
        await asyncio.gather(*(_on(node, _make_empty, staged) for node in self._nodes))
        return staged

    async def collect(self) -> None:
        await asyncio.gather(*map(self._collect_from, self._nodes))

    async def _collect_from(self, node: str) -> None:
        for name, size in await _on(node, _files_in, self._staged):
            (self._draft / name).parent.mkdir(parents=True, exist_ok=True)
            with (self._draft / name).open("wb") as file:
                for start in range(0, size, _CHUNK_BYTES):
                    chunk = await _on(node, _read, self._staged / name, start, _CHUNK_BYTES)
                    await asyncio.to_thread(file.write, chunk)
        await _on(node, shutil.rmtree, self._staged)


async def _on(node: str, function: Callable[..., Any], *arguments: object) -> Any:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    return await _call.options(scheduling_strategy=there).remote(function, arguments)


@ray.remote(num_cpus=0, max_retries=0)
def _call(function: Callable[..., Any], arguments: Sequence[object]) -> Any:
    return function(*arguments)


def _make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def _files_in(folder: Path) -> list[tuple[Path, int]]:
    return [(path.relative_to(folder), path.stat().st_size) for path in folder.rglob("*") if path.is_file()]


def _read(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        return os.pread(file.fileno(), size, start)
