"""Giving a tensor's device memory away for a while. Its views stay valid, as the storage object remains."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Parking:
    def __init__(self, tensors: Iterable[Tensor], zeros: bool = False, constant: bool = False) -> None:
        """With `zeros`, the tensors come back as zeros and need no copy. `constant` ones are copied only once."""
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._sizes = [(storage, storage.nbytes()) for storage in storages.values()]
        self._zeros, self._constant, self.is_parked = zeros, constant, False
        self._copies: list[Tensor] = []

    def park(self) -> None:
        if self.is_parked:
            return
        is_copied = self._zeros or (self._constant and self._copies)
        if not (self._zeros or self._copies):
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
            if self._zeros:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
            else:
                storage.copy_(self._copies[index].untyped_storage())
        self.is_parked = False
