"""RMS norms other than torch's own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_rl.models.architecture import Architecture
from nemo_rl.policy.layers.mesh import Axis


def norm_of(model: Architecture, size: int) -> nn.RMSNorm:
    return (CentredNorm if model.centred_norms else nn.RMSNorm)(size, model.norm_eps)


class CentredNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)


class SpanningNorm(nn.Module):
    """Over columns that are divided among the ranks of an axis."""

    def __init__(self, size: int, eps: float, axis: Axis) -> None:
        super().__init__()
        self.weight, self._eps, self._axis = nn.Parameter(torch.empty(size // axis.size)), eps, axis

    def forward(self, x: Tensor) -> Tensor:
        variance = self._axis.gather(x.float().square().mean(1, keepdim=True)[None]).mean(0)
        return (x * (variance + self._eps).rsqrt() * self.weight).to(x.dtype)
