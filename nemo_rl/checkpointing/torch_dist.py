"""The files by which Megatron's and torch's loaders find a checkpoint's blocks. We write them, and never read them.

`.metadata` is a pickle with several objects for each block. Each rank pickles those of its own blocks. The driver
wraps the ranks' pickles, unopened, in one that joins them as it is loaded, with the standard library alone.
torch's own files name its private `_StorageInfo`, so that class is part of the format. A test compares the two.
"""

import json
import pickle
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter, getitem, itemgetter
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from nemo_rl.checkpointing.block import Block

_COMMON_STATE = "common_state/shard_0_1"  # where Megatron looks for what is not a tensor


def describe(blocks: Sequence[Block]) -> bytes:
    """A pickle of four lists: the tensors by key, and each block's key, chunk and storage."""
    types = {name: dcp.TensorProperties(getattr(torch, name)) for name in {block.dtype for block in blocks}}
    firsts = (block for block in blocks if not any(block.offsets))
    tensors = [(b.key, dcp.TensorStorageMetadata(types[b.dtype], torch.Size(b.shape), [])) for b in firsts]
    chunks = [dcp.ChunkStorageMetadata(torch.Size(b.offsets), torch.Size(b.sizes)) for b in blocks]
    storage = [(dcp.MetadataIndex(b.key, b.offsets), _StorageInfo(b.file, b.start, b.length)) for b in blocks]
    return pickle.dumps((tensors, [block.key for block in blocks], chunks, storage))


def write_metadata(folder: Path, descriptions: Sequence[bytes]) -> None:
    with (folder / "common.distcp").open("wb") as file:
        torch.save([{}], file)
        entry = dcp.MetadataIndex(_COMMON_STATE), _StorageInfo("common.distcp", 0, file.tell())
    common = pickle.dumps(([(_COMMON_STATE, dcp.BytesStorageMetadata())], [], [], [entry]))

    ranks = _OnLoad(list, _OnLoad(map, pickle.loads, [common, *descriptions]))
    columns = (_OnLoad(map, itemgetter(column), ranks) for column in range(4))
    tensors, keys, chunks, storage = (_OnLoad(chain.from_iterable, column) for column in columns)
    by_key = _OnLoad(dict, tensors)
    # for key, chunk in zip(keys, chunks): by_key[key].chunks.append(chunk)
    lists = _OnLoad(map, attrgetter("chunks"), _OnLoad(map, _OnLoad(getattr, by_key, "get"), keys))
    appended = _OnLoad(list, _OnLoad(map, list.append, lists, chunks))
    metadata = _OnLoad(dcp.Metadata, by_key, None, _OnLoad(dict, storage))
    with (folder / ".metadata").open("wb") as file:
        pickle.dump(_OnLoad(getitem, (appended, metadata), 1), file)
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))


class _OnLoad:
    """An object that is unpickled as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._call
