"""Checking that vLLM loads each MoE expert where it belongs. A swap moves log-probabilities less than rounding does."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from nemo_rl.errors import RunError
from nemo_rl.refit.receiver import NamedTensors

_as_matrix = cache(re.compile(r".*\.(\d+)\.\w+\.experts\.(\d+)\.(gate|up|down)_proj\.weight(?:_packed)?").fullmatch)
_COMPARED = 32  # a matrix's first values, which are enough to tell it from any other
_QUANTISED = (torch.int32, torch.float8_e4m3fn)
_LABEL = "layer {}'s experts.{}.{}_proj"


class ExpertPlacementCheck:
    """Checks one refit. A kernel's layout may hide a matrix, so only one that is found elsewhere is an error."""

    def __init__(self, counts_codes: bool = False) -> None:
        """Marlin reorders a matrix's codes. With `counts_codes`, a matrix is also known by how often it has each."""
        self._starts: list[tuple[list[str], list[int], Tensor]] = []  # a bucket's labels, lengths and first values
        self._counts: dict[str, Tensor] | None = {} if counts_codes else None

    def record(self, tensors: NamedTensors) -> None:
        matrices = [(found.groups(), tensor) for name, tensor in tensors if (found := _as_matrix(name))]
        starts = [tensor[0, :_COMPARED].view(torch.uint8) for _, tensor in matrices]
        if starts:  # they stay on the device, so that no bucket waits for it
            labels = [_LABEL.format(*place) for place, _ in matrices]
            self._starts.append((labels, list(map(len, starts)), torch.cat(starts)))
        for (layer, expert, kind), tensor in matrices:
            if self._counts is not None and tensor.dtype in _QUANTISED:
                label = _LABEL.format(layer, expert, "down" if kind == "down" else "gate_up")
                self._counts[label] = _code_counts(tensor) + self._counts.get(label, 0)

    def check(self, model: nn.Module) -> None:
        """Call this before a direct reload lays the weights out for vLLM's kernels."""
        starts = {
            label: values.numpy().tobytes()
            for labels, lengths, joined in self._starts
            for label, values in zip(labels, joined.cpu().split(lengths), strict=True)
        }
        counts = {label: own.numpy().tobytes() for label, own in (self._counts or {}).items()}
        for loaded, held in ((starts, _first_values(model)), (counts, _counted_codes(model))):
            origins = {mark: label for label, mark in loaded.items()}
            for label, mark in held if origins else ():
                if mark != loaded.get(label, mark) and mark in origins:
                    raise RunError(f"it holds {origins[mark]} in the place of {label}, so its rollouts would be wrong.")


def _first_values(model: nn.Module) -> Iterator[tuple[str, bytes]]:
    for layer, local, inner, down in _stacks(model):
        kinds = ["gate", "up"] if inner.shape[1] != down.shape[2] else ["up"]
        for kind, stack in zip((*kinds, "down"), (*inner.chunk(len(kinds), 1), down), strict=True):
            starts = stack[:, 0, :_COMPARED].contiguous().view(torch.uint8).cpu().numpy()
            yield from ((_LABEL.format(layer, n, kind), starts[i].tobytes()) for n, i in local.items())


def _counted_codes(model: nn.Module) -> Iterator[tuple[str, bytes]]:
    for layer, local, *stacks in _stacks(model):
        for kind, stack in zip(("gate_up", "down"), stacks, strict=True):
            for expert, index in local.items() if stack.dtype in _QUANTISED else ():
                yield _LABEL.format(layer, expert, kind), _code_counts(stack[index]).numpy().tobytes()


def _code_counts(matrix: Tensor) -> Tensor:
    """How often each value of 4 bits occurs, but for 0, with which a kernel may pad."""
    octets = torch.bincount(matrix.contiguous().view(torch.uint8).flatten(), minlength=256).cpu().view(16, 16)
    return (octets.sum(0) + octets.sum(1))[1:]


def _stacks(model: nn.Module) -> Iterator[tuple[str, dict[int, int], Tensor, Tensor]]:
    """Each loaded layer's number, the index of each expert that this rank has, and its two stacks of matrices."""
    for name, module in model.named_modules():
        stacks: list[Any] = [module._parameters.get(own) for own in ("w13_weight", "w2_weight")]
        if isinstance(module, RoutedExperts) and all(map(_is_plain, stacks)):
            indices = range(len(stacks[0])) if module.expert_map is None else module.expert_map.tolist()
            local = {expert: index for expert, index in enumerate(indices) if index >= 0}
            yield re.findall(r"layers\.(\d+)", name)[0], local, stacks[0].detach(), stacks[1].detach()


def _is_plain(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.dim() == 3 and not weight.is_meta
