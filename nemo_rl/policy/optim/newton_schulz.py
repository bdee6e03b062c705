"""Muon's update: the Newton-Schulz iteration drives a batch of matrices' singular values towards 1."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor

from nemo_rl.config.schema.optimizer import OptimizerConfig

Polynomial = tuple[float, float, float]  # a singular value x becomes a x + b x^3 + c x^5

# The published coefficients that Megatron's names stand for.
_POLYNOMIALS: dict[str, list[Polynomial]] = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
}
_LEAST_NORM = 1e-7  # so an expert that gets no tokens comes to rest


def polynomials(kind: str, steps: int) -> list[Polynomial]:
    """Past the end of its list, `polar_express` stays with its last one, and the others start over."""
    known = _POLYNOMIALS[kind]
    return [known[min(step, len(known) - 1) if kind == "polar_express" else step % len(known)] for step in range(steps)]


def muon_update(momenta: Tensor, config: OptimizerConfig) -> Tensor:
    """Orthogonalises and scales `momenta`, which is [matrices, rows, columns] in float32."""
    rows, columns = momenta.shape[1:]
    ratio = rows / columns
    square = {"spectral": max(rows, columns), "shape_scaling": max(1, ratio), "unit_rms_norm": ratio}
    dtype = torch.float16 if config.muon_fp32_matmul_prec == "medium" else torch.float32
    update = orthogonalise(momenta, polynomials(config.muon_coefficient_type, config.muon_num_ns_steps), dtype)
    return update.float().mul_(square[config.muon_scale_mode] ** 0.5 * config.muon_extra_scale_factor)


def orthogonalise(matrices: Tensor, steps: Sequence[Polynomial], dtype: torch.dtype) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, steps, dtype).mT
    # Row by row, since torch's CPU norm loses digits over long float32 vectors.
    norms = matrices.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    x = (matrices / norms.clamp(min=_LEAST_NORM)).to(dtype)
    # Rounding gives the Gram matrix negative eigenvalues, which each step multiplies, so it is formed afresh: after
    # the two steepest steps, then after every three. Near a square it saves no work, and every step is a plain one.
    is_wide = 2 * x.shape[2] > 3 * x.shape[1]
    for group in [steps[:2], *batched(steps[2:], 3)] if is_wide else batched(steps, 1):
        x = _factor(x @ x.mT, group) @ x
    return x


def _factor(gram: Tensor, steps: Sequence[Polynomial]) -> Tensor:
    """The small square matrix that `steps` together multiply x by, given the Gram matrix of x."""
    product = gram
    for index, (a, b, c) in enumerate(steps):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor @ product if index else factor
        if index + 1 < len(steps):
            gram = factor @ gram @ factor
    return product
