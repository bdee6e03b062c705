"""A linear layer's frozen weight, held in FP8 or in 4 bits."""

from collections.abc import Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.kernels.quantised import QuantisedMatrix, quantised_product
from nemo_rl.models.quantised import Quantisation
from nemo_rl.models.table import Weight


class QuantisedWeight(nn.Module):
    """A fused matrix. A checkpoint may store only some of its weights quantised, so it is a stack of runs of rows."""

    def __init__(self, like: Tensor, weights: Sequence[Weight], quantisation: Quantisation) -> None:
        """`like` has the shape and type of this rank's fused matrix, and `weights` are stacked in it."""
        super().__init__()
        self.shape, self.dtype = like.shape, like.dtype
        *experts, rows, columns = like.shape
        row_shards = sum(weight.shape[0] for weight in weights) // rows
        group = quantisation.group(weights[0], weights[0].shape[1] // columns)
        self._runs: list[_Rows] = []
        for is_quantised, run in groupby(weights, quantisation.covers):
            shape = (*experts, sum(weight.shape[0] for weight in run) // row_shards, columns)
            self._runs.append(_Rows(shape, like.dtype, quantisation if is_quantised else None, group))
        self.runs = nn.ModuleList(self._runs)

    def times(self, x: Tensor, ends: Tensor | None) -> Tensor:
        parts = (run.held() for run in self._runs)
        products = [
            matrix_product(x, p, ends) if isinstance(p, Tensor) else quantised_product(x, p, ends) for p in parts
        ]
        return torch.cat(products, 1) if len(products) > 1 else products[0]

    def dequantised(self) -> Tensor:
        parts = [values_of(run.held(), self.dtype) for run in self._runs]
        return torch.cat(parts, -2) if len(parts) > 1 else parts[0]

    def view(self, start: int, rows: int) -> Tensor | QuantisedMatrix:
        """One weight's rows. `start` is the position of its first element in the flattened matrix."""
        expert, first = divmod(start // self.shape[-1], self.shape[-2])
        for run in self._runs:
            if first < run.rows:
                break
            first -= run.rows
        return run.held((*[expert] * (len(self.shape) - 2), slice(first, first + rows)))


class _Rows(nn.Module):
    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, quantisation: Quantisation | None, group: int
    ) -> None:
        super().__init__()
        *stacked, columns = shape
        self.rows, self._form = shape[-2], quantisation.form if quantisation else None
        if quantisation:
            self.values = nn.Buffer(
                torch.empty(*stacked, columns // (1 if self._form == "fp8" else 2), dtype=torch.uint8)
            )
            self.scales = nn.Buffer(
                torch.empty(*stacked, columns // group, dtype=getattr(torch, quantisation.scale_dtype))
            )
        else:
            self.values = nn.Buffer(torch.empty(shape, dtype=dtype))

    def held(self, index: tuple[int | slice, ...] = ()) -> Tensor | QuantisedMatrix:
        return QuantisedMatrix(self._form, self.values[index], self.scales[index]) if self._form else self.values[index]


def values_of(held: Tensor | QuantisedMatrix, dtype: torch.dtype) -> Tensor:
    return held.to(dtype) if isinstance(held, Tensor) else held.dequantised(dtype)


def matrix_product(x: Tensor, matrix: Tensor, ends: Tensor | None, bias: Tensor | None = None) -> Tensor:
    if matrix.dim() == 2:
        return F.linear(x, matrix, bias)
    if not len(x):  # a rank may get no tokens, and a grouped product does not promise a gradient of zeros then
        return F.linear(x, matrix[0])
    return torch._grouped_mm(x, matrix.transpose(1, 2), ends)
