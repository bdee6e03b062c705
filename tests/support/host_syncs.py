"""Finding, on a CPU, the operations in a layer for which the host would wait for a GPU."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_FROM_THE_HOST = ("tensor", "_frequencies")  # one copies through pinned memory, and the other runs once in a process


def _record(found, operation):
    """Counts the operation under the innermost function of the layers or kernels, if one is running."""
    frame, place = sys._getframe(), None
    while frame:
        name, path = frame.f_code.co_name, Path(frame.f_code.co_filename)
        if path.parent.name in ("layers", "kernels") and "nemo_rl" in path.parts:
            if name.endswith("_reference") or name in _FROM_THE_HOST:  # a GPU runs a kernel in a reference's place
                return
            place = place or f"{path.name}:{name}"
        frame = frame.f_back
    if place:
        found[place, operation] += 1


def _waits(operation, arguments, keywords):
    if operation.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    if operation.overloadpacket is aten.repeat_interleave:
        return keywords.get("output_size") is None
    if operation.overloadpacket is aten.lift_fresh:  # a tensor made of Python values, in pageable memory
        return arguments[0].dim() > 0
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operation.tags)


class _Watch(TorchDispatchMode):
    def __init__(self, found):
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if _waits(operation, arguments, keywords or {}):
            _record(self._found, operation.overloadpacket.__name__)
        return operation(*arguments, **keywords or {})


@contextmanager
def host_syncs():
    """Gives a count by (place, operation)."""
    found = Counter()

    def watched(name):
        def method(*arguments, original=getattr(torch.Tensor, name), **keywords):  # noqa: B008
            _record(found, name)
            return original(*arguments, **keywords)

        return mock.patch.object(torch.Tensor, name, method)

    with ExitStack() as stack:
        for name in ("tolist", "cpu", "new_tensor", "__array__"):  # on a CPU, these reach no operator of their own
            stack.enter_context(watched(name))
        stack.enter_context(_Watch(found))
        yield found
