"""Giving a tensor's device memory away for a while. Its views stay valid, as the storage object remains."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Parking:
    def __init__(self, tensors: Iterable[Tensor], discards: bool = False, constant: bool = False) -> None:
        """With `discards`, the tensors come back with no values. `constant` ones are copied only once."""
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._sizes = [(storage, storage.nbytes()) for storage in storages.values()]
        self._discards, self._constant, self.is_parked = discards, constant, False
        self._copies: list[Tensor] = []

    def park(self) -> None:
        if self.is_parked:
            return
        is_copied = self._discards or (self._constant and self._copies)
        if not (self._discards or self._copies):
            self._copies = [torch.empty(size, dtype=torch.uint8) for _, size in self._sizes]
        for index, (storage, _) in enumerate(self._sizes):
            if not is_copied:
                self._copies[index].untyped_storage().copy_(storage)
            storage.resize_(0)
        self.is_parked = True

    def fetch(self) -> None:
        if not self.is_parked:
            return
        for index, (storage, size) in enumerate(self._sizes):
            storage.resize_(size)
            if not self._discards:
                storage.copy_(self._copies[index].untyped_storage())
        self.is_parked = False
