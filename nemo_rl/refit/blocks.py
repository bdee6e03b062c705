"""The blocks of a model that a refit must each be seen to change. An engine's names and ours agree on these."""

import re
from collections.abc import Iterable

from nemo_rl.models.lora import is_factor

Digests = dict[str, int]  # by block
ADAPTER = "adapter tensors"  # an engine replaces them all at once
_LAYER = re.compile(r"\blayers\.(\d+)\.")


def block_of(name: str) -> str:
    """In the words of an error. A layer's norms count with its attention."""
    if is_factor(name):
        return ADAPTER
    if layer := _LAYER.search(name):
        return f"weights in layer {layer[1]}'s {'MLP' if '.mlp.' in name else 'attention'}"
    return "weights outside the layers"


def digests(checksums: Iterable[tuple[str, int]]) -> Digests:
    """From the checksums of named tensors."""
    blocks: Digests = {}
    for name, checksum in checksums:
        block = block_of(name)
        blocks[block] = hash((blocks.get(block, 0), checksum))
    return blocks
