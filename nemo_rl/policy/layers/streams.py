"""A second stream, for copies beside the computation. On a CPU, torch's streams do nothing."""

from contextlib import AbstractContextManager
from functools import cache

import torch


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()

    @staticmethod
    @cache
    def of(device: torch.device, purpose: str) -> "SideStream":
        return SideStream(device)

    def current(self) -> AbstractContextManager[None]:
        return self._module.stream(self._stream)

    def follow(self) -> None:
        """What this stream does next waits for all that the computing stream has been given."""
        self._stream.wait_stream(self._module.current_stream())

    def join(self) -> None:
        """What the computing stream does next waits for all that this stream has been given."""
        self._module.current_stream().wait_stream(self._stream)
