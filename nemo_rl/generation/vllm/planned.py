"""Loading a bucket in a few launches. vLLM traces its loaders once, which shows where each tensor's values go.

The loaders themselves search every expert's name for each tensor, and launch a copy for each.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader.reload import LoadPlan, plan_loads
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from nemo_rl.generation.vllm.stored import is_stored_as_sent
from nemo_rl.models.names import Names
from nemo_rl.refit.buckets import BucketEntry
from nemo_rl.refit.copies import copy_all
from nemo_rl.refit.receiver import NamedTensors

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Write:
    target: Tensor  # in a parameter
    region: tuple[slice, ...] | None  # of the shard; None if the target takes all of it, in its shape
    parameter: str


class PlannedLoader:
    def __init__(self, entries: Iterable[BucketEntry], names: Names, is_gpt_oss: bool) -> None:
        self._names = names
        self._entries = [entry for entry in entries if is_stored_as_sent(entry.name, is_gpt_oss)]
        self._writes: dict[str, list[_Write]] = {}
        self._addresses: list[int] = []

    def begin(self, model: nn.Module) -> None:
        """Call this once a direct reload has begun. A plan holds for as long as no parameter moves."""
        self._model, addresses = model, [parameter.data_ptr() for parameter in model.parameters()]
        if addresses == self._addresses or not self._entries:
            return
        self._addresses, self._writes = addresses, {}
        entries = {self._names.published(entry.name): entry for entry in self._entries}
        try:
            plan = plan_loads(model, [_as_whole(name, entry) for name, entry in entries.items()])
        except Exception as error:  # a loader may raise anything on a tensor without values
            logger.warning("Refits load each tensor by itself, which is slower, as vLLM cannot plan them: %s", error)
            self._entries = []
            return
        self._writes = {e.name: own for name, e in entries.items() if (own := _writes_of(name, e, plan)) is not None}

    def load(self, tensors: NamedTensors) -> NamedTensors:
        """Returns the tensors that need their loaders, which do more than copy them."""
        copies, others = [], []
        for name, tensor in tensors:
            if name not in self._writes:
                others.append((name, tensor))
            for write in self._writes.get(name, ()):
                source = tensor if write.region is None else tensor[write.region].reshape(write.target.shape)
                copies.append((write.target, source))
                mark_loaded(self._model, write.parameter)
        copy_all(copies)
        return others


def _as_whole(name: str, entry: BucketEntry) -> ParamMeta:
    shape = tuple(size * entry.shard.count if axis == entry.axis else size for axis, size in enumerate(entry.shape))
    return ParamMeta(name, getattr(torch, entry.dtype), shape)


def _writes_of(name: str, entry: BucketEntry, plan: LoadPlan) -> list[_Write] | None:
    """None if the loader must run. That includes one that reads outside the shard, which it is then stopped at."""
    if (targets := plan.get_dest(name)) is None:
        return None
    origin, writes = [entry.shard.index * size * (axis == entry.axis) for axis, size in enumerate(entry.shape)], []
    for (box, target), write in zip(targets, plan.entries[name].writes, strict=True):
        region = tuple(slice(start - first, stop - first) for (start, stop), first in zip(box, origin, strict=True))
        if any(span.start < 0 or span.stop > size for span, size in zip(region, entry.shape, strict=True)):
            return None
        parameter = ".".join(filter(None, [write.module, write.tensor]))
        if region == tuple(slice(0, size) for size in entry.shape) and target.is_contiguous():
            writes.append(_Write(target.view(entry.shape), None, parameter))
        else:
            writes.append(_Write(target, region, parameter))
    return writes
