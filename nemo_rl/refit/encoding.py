"""A matrix that an engine holds quantised travels as two tensors, its scales and its values, which its holders make.

From there on they are tensors like any other: they are checksummed, gathered, compared for a delta and verified.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.checkpointing.fp8 import block_scales, to_fp8
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.models.fp8 import BLOCK, SCALE, scale_shape
from nemo_rl.models.locations import INT4, MXFP4
from nemo_rl.models.quantised import Quantisation, matrix_of
from nemo_rl.models.table import Weight
from nemo_rl.refit.plan import Holders, ShardIndex


@dataclass(frozen=True)
class RefitEncoding:
    dtype: str  # of the other weights, and of a matrix before it is quantised
    quantisation: Quantisation | None = None
    powers_of_two: bool = False
    matrices: frozenset[str] = frozenset()  # those that are quantised
    divided: tuple[Weight, ...] = ()  # those of them that no rank has whole

    @classmethod
    def of(
        cls,
        weights: Sequence[Weight],
        holders: Holders,
        dtype: str,
        quantisation: Quantisation | None = None,
        powers_of_two: bool = False,
    ) -> "RefitEncoding":
        matrices = tuple(filter(quantisation.covers, weights)) if quantisation else ()
        divided = tuple(weight for weight in matrices if len(holders[weight.name]) > 1)
        return cls(dtype, quantisation, powers_of_two, frozenset(weight.name for weight in matrices), divided)

    def tensors(self, weights: Sequence[Weight], holders: Holders) -> tuple[list[Weight], Holders]:
        """What is sent for these weights, and the ranks that have it. FP8's few scales are never divided."""
        tensors: list[Weight] = []
        held: Holders = {}
        for weight in weights:
            parts = holders[weight.name]
            if self.quantisation and weight.name in self.matrices:
                values, scales = self.quantisation.stored_tensors(weight)
                is_fp8 = self.quantisation.form == "fp8"
                tensors += replace(scales, split=None) if is_fp8 else scales, values
                held[scales.name], held[values.name] = [list(chain(*parts))] if is_fp8 else parts, parts
            else:
                tensors.append(weight)
                held[weight.name] = parts
        return tensors, held


class PartEncoder:
    """Gives a rank's part of each tensor that is sent."""

    def __init__(
        self,
        encoding: RefitEncoding,
        parts: Mapping[str, ShardIndex],
        held: Callable[[str], Tensor | QuantisedMatrix],
        device: torch.device,
    ) -> None:
        self._encoding = encoding
        self._parts = parts
        self._held = held
        self._device = device
        self._dtype = getattr(torch, encoding.dtype)
        self._matrices = encoding.matrices
        self._divided = {weight.name: weight for weight in encoding.divided}
        self._scales: dict[str, Tensor] = {}  # of whole FP8 matrices

    def find_scales(self) -> None:
        """Every rank calls this as a refit begins. A block that ranks divide gets the largest of their scales."""
        if not (self._encoding.quantisation and self._encoding.quantisation.form == "fp8"):
            return
        divided = self._encoding.divided
        sizes = [math.prod(scale_shape(weight.shape)) for weight in divided]
        shared = torch.zeros(sum(sizes), device=self._device)
        views = {w.name: own.view(scale_shape(w.shape)) for w, own in zip(divided, shared.split(sizes), strict=True)}
        for name in self._parts.keys() & self._matrices:
            offsets = self._offsets(name)
            self._scales[name] = scales = self._own_scales(self._held(name), offsets)
            if name in views:
                self._scales[name] = views[name]
                _from(views[name], offsets, scales.shape).copy_(scales)
        if divided:
            dist.all_reduce(shared, dist.ReduceOp.MAX)

    def part(self, name: str) -> Tensor:
        if (matrix := matrix_of(name)) not in self._matrices or name.endswith(".bias"):
            held = self._held(name)
            return held.dequantised(self._dtype) if isinstance(held, QuantisedMatrix) else held
        if name.endswith(SCALE):
            return self._scales[matrix]
        if isinstance(held := self._held(matrix), QuantisedMatrix):
            return _stored(held, name)
        offsets = self._offsets(matrix)
        padded = self._from_a_corner(held, offsets)
        values = to_fp8(padded, _from(self._scales[matrix], offsets, scale_shape(padded.shape)))
        return values[offsets[0] % BLOCK :, offsets[1] % BLOCK :]

    def _offsets(self, name: str) -> list[int]:
        """Where this rank's part starts in the matrix."""
        if not (weight := self._divided.get(name)):
            return [0, 0]
        part, split = self._parts[name], weight.split or 0
        return [size // part.count * part.index * (axis == split) for axis, size in enumerate(weight.shape)]

    def _own_scales(self, held: Tensor | QuantisedMatrix, offsets: list[int]) -> Tensor:
        """One for each block that the part reaches into."""
        if not isinstance(held, QuantisedMatrix):
            return block_scales(self._from_a_corner(held, offsets), self._encoding.powers_of_two)
        rows, columns = (
            (torch.arange(-(offset % BLOCK), size, BLOCK, device=held.scales.device)).clamp(min=0)
            for offset, size in zip(offsets, held.values.shape, strict=True)
        )
        group = held.values.shape[1] // held.scales.shape[1]
        return held.scales[rows][:, columns // group].to(self._device, torch.float32)

    def _from_a_corner(self, part: Tensor, offsets: list[int]) -> Tensor:
        """Zeros stand for what other ranks have of the part's first blocks."""
        part, (above, left) = part.to(self._device, self._dtype), (offset % BLOCK for offset in offsets)
        return F.pad(part, (left, 0, above, 0)) if above or left else part


def _from(scales: Tensor, offsets: list[int], shape: Sequence[int]) -> Tensor:
    return scales[offsets[0] // BLOCK :, offsets[1] // BLOCK :][: shape[0], : shape[1]]


def _stored(matrix: QuantisedMatrix, name: str) -> Tensor:
    """The very bits that the trainer holds, under a checkpoint's types."""
    if name.endswith((".weight", INT4, MXFP4)):
        return matrix.values.view({"fp8": torch.float8_e4m3fn, "int4": torch.int32}.get(matrix.form, torch.uint8))
    if matrix.form == "mxfp4":
        return (matrix.scales.float().view(torch.int32) >> 23).to(torch.uint8)  # a power of two's exponent
    return matrix.scales
