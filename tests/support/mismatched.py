"""Embedded engines that choose otherwise than the trainer. They compute the same once the choices are replayed."""

import torch

from nemo_rl.generation.embedded.engine import EmbeddedEngine


class RoutesOtherwise(EmbeddedEngine):
    """The bias changes which experts are chosen, and not their weights."""

    BIAS = 0.01

    def _load(self, tensors):
        def biased(name, tensor):
            return tensor + self.BIAS * torch.arange(len(tensor)) if name.endswith("correction_bias") else tensor

        super()._load([(name, biased(name, tensor)) for name, tensor in tensors])


class RoutesFarOtherwise(RoutesOtherwise):
    BIAS = 0.2


class SelectsOtherwise(EmbeddedEngine):
    def _load(self, tensors):
        super()._load([(name, -tensor if ".indexer.weights_proj" in name else tensor) for name, tensor in tensors])


class RoutesAndSelectsOtherwise(RoutesOtherwise, SelectsOtherwise):
    pass
