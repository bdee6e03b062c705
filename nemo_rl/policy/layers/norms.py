"""The RMS norms that torch lacks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.models.architecture import Architecture
from nemo_rl.policy.layers.mesh import Axis


def norm_of(model: Architecture, size: int) -> nn.RMSNorm:
    return (CentredNorm if model.centred_norms else nn.RMSNorm)(size, model.norm_eps)


class CentredNorm(nn.RMSNorm):
    """A zero-centred RMS norm, which scales by `1 + weight`."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)


class SpanningNorm(nn.Module):
    """An RMS norm over columns that are sharded among the ranks of an axis."""

    def __init__(self, size: int, eps: float, axis: Axis) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size // axis.size))
        self._eps, self._axis = eps, axis

    def forward(self, x: Tensor) -> Tensor:
        variance = self._axis.all_gather(x.float().square().mean(1, keepdim=True)[None]).mean(0)
        return (x * (variance + self._eps).rsqrt() * self.weight).to(x.dtype)
