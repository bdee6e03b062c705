"""An engine worker's side of a refit. It is the same in both engines."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.distributed.process_group import StoreAddress
from nemo_rl.errors import RunError
from nemo_rl.models.fp8 import SCALE
from nemo_rl.refit.blocks import ADAPTER, Digests, digests
from nemo_rl.refit.checksum import checksums
from nemo_rl.refit.plan import Bucket
from nemo_rl.refit.transports import Link, SharedBuffer, buffer_bytes, synchronize, view
from nemo_rl.refit.weight_sets import WeightSet

NamedTensors = list[tuple[str, Tensor]]
Quantiser = Callable[[str, Tensor], tuple[Tensor, Tensor] | None]  # values and scales, for a matrix held in FP8


@dataclass(frozen=True)
class Connection:
    buckets: dict[WeightSet, list[Bucket]]
    source: SharedBuffer | StoreAddress


@dataclass(frozen=True)
class Receipt:
    destination: str
    seen: list[tuple[str, list[int]]]  # what arrived, with the checksum of each piece
    handed: Digests  # of what the loader was given, after quantisation
    held: Digests  # of the model's parameters and its adapter afterwards


class Receiver:
    def __init__(self, name: str, connection: Connection, device: torch.device) -> None:
        self._name, self._cargoes, self._device = name, connection.buckets, device
        self.weight_set, self._last_held = WeightSet.MODEL, Digests()
        self._handed: list[tuple[str, int]] = []
        self._seen: list[tuple[str, list[int]]] = []
        self._link = None
        if isinstance(connection.source, SharedBuffer):
            self._buffer = connection.source.open(device)
        else:
            size = max(map(buffer_bytes, self._cargoes.values()))
            self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
            self._link = Link(connection.source, name, False, device)

    def begin(self, weight_set: WeightSet, parameters: Iterable[tuple[str, Tensor]]) -> None:
        """The frozen base is never sent again, so it must be as the last refit left it, sleep or no sleep."""
        self.weight_set = weight_set
        if weight_set is WeightSet.ADAPTER and digests(self._checksums(parameters)) != self._last_held:
            raise RunError(
                "its copy of the frozen base has changed since the last refit, so its rollouts would be wrong."
            )

    def receive(self, round_: int, quantise: Quantiser, load: Callable[[NamedTensors], object]) -> None:
        """`load` gets a quantised matrix as its values and then its scales."""
        bucket = self._cargoes[self.weight_set][round_]
        slots, tensors = {slot.name: slot for slot in bucket}, self._fetch(bucket)
        pieces = [tensor.chunk(slots[name].pieces, slots[name].axis) for name, tensor in tensors]
        sums = iter(checksums((piece for own in pieces for piece in own), self._device))
        seen = [(name, [next(sums) for _ in own]) for (name, _), own in zip(tensors, pieces, strict=True)]
        self._seen += seen
        in_fp8 = {name: pair for name, tensor in tensors if (pair := quantise(name, tensor))}
        # A change may be lost in quantisation, so such a matrix is judged by its values and scales.
        self._handed += self._checksums((name, half) for name, pair in in_fp8.items() for half in pair)
        self._handed += [(name, hash(tuple(own))) for name, own in seen if name not in in_fp8]
        weights: NamedTensors = []
        for name, tensor in tensors:
            weights += zip((name, name + SCALE), in_fp8[name], strict=True) if name in in_fp8 else [(name, tensor)]
        load(weights)
        synchronize(self._device)  # the outlet is about to overwrite the buffer

    def _fetch(self, bucket: Bucket) -> NamedTensors:
        if self._link:
            self._link.transfer(self._buffer, bucket)
        return [(slot.name, view(self._buffer, slot)) for slot in bucket]

    def receipt(self, parameters: Iterable[tuple[str, Tensor]], adapter: Iterable[Tensor] = ()) -> Receipt:
        held, adapter_digest = digests(self._checksums(parameters)), hash(tuple(checksums(adapter, self._device)))
        if self.weight_set is not WeightSet.DRAFT:
            self._last_held = held
        receipt = Receipt(self._name, self._seen, digests(self._handed), held | {ADAPTER: adapter_digest})
        self._seen, self._handed = [], []
        return receipt

    def _checksums(self, tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, int]]:
        named = list(tensors)
        sums = checksums((tensor for _, tensor in named), self._device)
        return [(name, own) for (name, _), own in zip(named, sums, strict=True)]
