"""An export's matrices in FP8 or INT4, as published checkpoints store them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from nemo_rl.checkpointing.fp8 import quantise
from nemo_rl.checkpointing.output import Tensors
from nemo_rl.errors import UserError
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.models.fp8 import BLOCK, SCALE, can_be_fp8
from nemo_rl.models.locations import INT4
from nemo_rl.models.model import Model
from nemo_rl.models.quantised import Quantisation
from nemo_rl.models.targets import has_interleaved_experts

Held = Iterable[tuple[str, Tensor | QuantisedMatrix]]


def in_fp8(model: Model, but: frozenset[str] = frozenset()) -> Quantisation:
    if has_interleaved_experts(model.served_outline):
        raise UserError("Neither transformers nor vLLM reads gpt-oss in FP8.\n  Leave out --fp8.")
    return Quantisation("fp8", frozenset(weight.module for weight in model.table if can_be_fp8(weight)) - but)


def as_held(model: Model, merged: frozenset[str]) -> Quantisation:
    """The base's own form, but for the `merged` modules and those that vLLM fuses with them."""
    remedy = "Leave out --quantised."
    if (held := model.quantisation) is None:
        raise UserError(f"The run had no peft.base_precision, so its base was not quantised.\n  {remedy}")
    if held.form not in ("fp8", "int4") or has_interleaved_experts(model.served_outline):
        cause = f"The base is in {held.form}. Only fp8 and int4 can be written, and neither for gpt-oss."
        raise UserError(f"{cause}\n  {remedy}")
    units = {weight.unit for weight in model.served_outline if weight.module in merged}
    if not (modules := held.modules - {weight.module for weight in model.served_outline if weight.unit in units}):
        raise UserError(f"Every quantised matrix of the base is a merged target.\n  {remedy}")
    return replace(held, modules=modules)


def stored_tensors(tensors: Held, model: Model, quantisation: Quantisation | None) -> Tensors:
    """A matrix that is quantised already keeps its bits, and any other that `quantisation` covers is put in FP8."""
    matrices = {weight.name for weight in model.table if quantisation and quantisation.covers(weight)}
    for name, tensor in tensors:
        if isinstance(tensor, QuantisedMatrix):
            yield from ((name + ending, part.cpu().contiguous()) for ending, part in _parts(tensor))
        else:
            yield from (
                zip((name, name + SCALE), quantise(tensor), strict=True) if name in matrices else [(name, tensor)]
            )


def _parts(matrix: QuantisedMatrix) -> Iterator[tuple[str, Tensor]]:
    rows, width = matrix.values.shape
    if matrix.form == "fp8":
        yield "", matrix.values.view(torch.float8_e4m3fn)
        yield SCALE, matrix.scales[::BLOCK, :: BLOCK * matrix.scales.shape[1] // width]
    else:
        yield INT4, matrix.values.contiguous().view(torch.int32)
        yield "_scale", matrix.scales
        yield "_shape", torch.tensor([rows, 2 * width])
