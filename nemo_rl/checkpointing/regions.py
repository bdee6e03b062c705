"""A rank's region of a quantised matrix. It has the values that the whole matrix has there, whatever the layout."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.models.fp8 import BLOCK
from nemo_rl.models.quantised import NF4_BLOCK

Region = tuple[slice, ...]


def from_fp8(values: Tensor, scales: Tensor) -> QuantisedMatrix:
    """Gives every row the scales of its blocks."""
    rows, columns = values.shape
    down = torch.arange(rows, device=values.device) // BLOCK
    across = torch.arange(0, columns, math.gcd(BLOCK, columns), device=values.device) // BLOCK
    return QuantisedMatrix("fp8", values.view(torch.uint8), scales.float()[down][:, across])


def quantised_region(
    read: Callable[[Region], QuantisedMatrix], shape: tuple[int, ...], region: Region
) -> QuantisedMatrix:
    """`read` is asked only for whole blocks and groups, of any form."""
    spans = [range(size)[part] for size, part in zip(shape, (*region, slice(None), slice(None)), strict=False)]
    if shape[1] % NF4_BLOCK:  # its blocks cross rows
        around = tuple(slice(0, size) for size in shape)
    else:
        around = tuple(
            slice(span.start // BLOCK * BLOCK, min(span.stop + -span.stop % BLOCK, size))
            for span, size in zip(spans, shape, strict=True)
        )
    rows, columns = (slice(s.start - a.start, s.stop - a.start) for s, a in zip(spans, around, strict=True))
    return cut(read(around), rows, columns)


def cut(matrix: QuantisedMatrix, rows: slice, columns: slice) -> QuantisedMatrix:
    """Where the cut divides a group, the groups become narrower, and repeat their scales."""
    per_byte = 1 if matrix.form == "fp8" else 2
    assert columns.start % per_byte == columns.stop % per_byte == 0
    before = matrix.values.shape[1] * per_byte // matrix.scales.shape[1]
    after = math.gcd(before, columns.start, columns.stop)
    groups = torch.arange(columns.start, columns.stop, after, device=matrix.scales.device) // before
    values = matrix.values[rows, columns.start // per_byte : columns.stop // per_byte]
    return QuantisedMatrix(matrix.form, values, matrix.scales[rows][:, groups])
