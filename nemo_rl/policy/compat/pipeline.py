"""What Megatron's pipeline schedules are given in place of its model chunks and its communicator."""

from collections.abc import Sequence
from typing import Any

from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from torch import Tensor, nn

Shape = tuple[int, int, int]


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

    def __init__(self, group: Any, config: Any, shapes: Sequence[Shape]) -> None:
        super().__init__(group, config)
        chunks, stages = config.virtual_pipeline_model_parallel_size or 1, group.size()
        order = get_schedule_table(len(shapes), chunks, stages)  # the backward pass counts chunks from the end
        self._activations = (shapes[index] for index, chunk in order if chunk or group.rank() > 0)
        self._gradients = (shapes[index] for index, chunk in order if chunk or group.rank() < stages - 1)

    def _communicate_shapes(self, to_next: Any, to_previous: Any, from_previous: bool, from_next: bool) -> Any:
        return from_previous and next(self._activations), from_next and next(self._gradients)
