"""The files by which Megatron's and torch's loaders find a checkpoint's blocks. We write them, and never read them.

`.metadata` is a pickle with several objects for each block. Each rank pickles those of its own blocks. The driver
wraps the ranks' pickles, unopened, in one that joins them as it is loaded, with the standard library alone.
"""

import json
import pickle
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter, getitem, itemgetter
from pathlib import Path
from typing import Any

import torch

from nemo_rl.checkpointing.block import Block

_COMMON_STATE = "common_state/shard_0_1"  # where Megatron looks for what is not a tensor


def describe(blocks: Sequence[Block]) -> bytes:
    """Four lists: tensors by key, each block's key, each block's box, and the blocks' places in the file."""
    from torch.distributed.checkpoint import metadata as dcp  # it takes seconds, and only a run that saves needs it
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    types = {name: dcp.TensorProperties(getattr(torch, name)) for name in {block.dtype for block in blocks}}
    firsts = (block for block in blocks if not any(block.offsets))
    tensors = [(own.key, dcp.TensorStorageMetadata(types[own.dtype], torch.Size(own.shape), [])) for own in firsts]
    boxes = [dcp.ChunkStorageMetadata(torch.Size(own.offsets), torch.Size(own.sizes)) for own in blocks]
    places = [
        (dcp.MetadataIndex(own.key, own.offsets), _StorageInfo(own.file, own.start, own.length)) for own in blocks
    ]
    return pickle.dumps((tensors, [block.key for block in blocks], boxes, places))


def write_metadata(folder: Path, descriptions: Sequence[bytes]) -> None:
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    with (folder / "common.distcp").open("wb") as file:
        torch.save([{}], file)
        place = dcp.MetadataIndex(_COMMON_STATE), _StorageInfo("common.distcp", 0, file.tell())
    common = pickle.dumps(([(_COMMON_STATE, dcp.BytesStorageMetadata())], [], [], [place]))

    ranks = _OnLoad(list, _OnLoad(map, pickle.loads, [common, *descriptions]))
    tensors, keys, boxes, places = (_OnLoad(chain.from_iterable, _OnLoad(map, itemgetter(n), ranks)) for n in range(4))
    by_key = _OnLoad(dict, tensors)
    # for key, box in zip(keys, boxes): by_key[key].chunks.append(box)
    chunks = _OnLoad(map, attrgetter("chunks"), _OnLoad(map, _OnLoad(getattr, by_key, "get"), keys))
    appended = _OnLoad(list, _OnLoad(map, list.append, chunks, boxes))
    metadata = _OnLoad(dcp.Metadata, by_key, None, _OnLoad(dict, places))
    with (folder / ".metadata").open("wb") as file:
        pickle.dump(_OnLoad(getitem, (appended, metadata), 1), file)
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))


class _OnLoad:
    """It is unpickled as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._call
