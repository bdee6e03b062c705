"""The copies of a matrix that exist only during a product with it."""

from nemo_rl.models.model import Model
from nemo_rl.planning.parameters import Parameter, Stage

_MERGING = 12  # bytes for each element: the matrix, B @ A and their sum, in float32


def product_workspace(model: Model, stage: Stage, item: int, in_fp8: frozenset[str]) -> int:
    """The most bytes for any of a stage's matrices. A matrix of experts is that of all of the rank's experts."""

    def of(parameter: Parameter) -> int:
        if model.lora and any(map(model.lora.merges, parameter.weights)):
            return _MERGING * parameter.size
        is_in_fp8 = any(weight.module in in_fp8 for weight in parameter.weights)
        return item * parameter.quantised + parameter.size * is_in_fp8

    return max(map(of, stage.parameters))
