"""What Megatron's pipeline schedules are given in place of its model chunks and its communicator."""

from collections.abc import Sequence
from typing import Any

from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from torch import Tensor, nn


class ModelChunk(nn.Module):
    """Stands for one chunk of a rank's model. It has no parameters, so a rank keeps one model, and one optimizer."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        self.input: Tensor | None = None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self.input,) = tensors


class KnownShapes(P2PCommunicator):
    """Every stage has the micro-batches, so none needs to be told a tensor's shape.

    Megatron's exchange of shapes makes the host wait for the device at every transfer. With two interleaved stages,
    where one peer is both neighbours, it also takes the shape of an activation for that of a gradient.
    """

    def __init__(self, group: Any, config: Any, tokens: Sequence[int], widths: Sequence[int]) -> None:
        """`tokens` are this rank's of each micro-batch, and `widths` those of the input of each chunk in the model."""
        super().__init__(group, config)
        stages, stage = group.size(), group.rank()
        order = get_schedule_table(len(tokens), len(widths) // stages, stages)
        forward = ((index, chunk * stages + stage) for index, chunk in order)
        backward = ((index, len(widths) - (chunk + 1) * stages + stage + 1) for index, chunk in order)
        self._activations, self._gradients = (
            iter([(tokens[index], 1, widths[chunk]) for index, chunk in inputs if 0 < chunk < len(widths)])
            for inputs in (forward, backward)
        )

    def _communicate_shapes(self, to_next: Any, to_previous: Any, from_previous: bool, from_next: bool) -> Any:
        return from_previous and next(self._activations), from_next and next(self._gradients)
