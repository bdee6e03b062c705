"""The preflight's checks on one device: a matrix product, files and imports, and an all-reduce."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from nemo_rl.config.import_paths import import_function
from nemo_rl.distributed.actor import Worker
from nemo_rl.distributed.process_group import Membership, StoreAddress, join_process_group
from nemo_rl.errors import RunError, first_of

_SIDE = 1024


class DeviceCheck(Worker):
    def __init__(self) -> None:
        self._gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        self._device = torch.device("cuda", 0) if self._gpu else torch.device("cpu")

    def try_device(self) -> list[str]:
        name = f"GPU {self._gpu}" if self._gpu else "the CPU"
        try:
            ones = torch.ones(_SIDE, _SIDE, device=self._device)
            return [] if bool((ones @ ones == _SIDE).all()) else [f"{name} multiplies matrices wrongly."]
        except (RuntimeError, AssertionError) as error:  # the latter from a torch without CUDA
            return [f"{name} does not work: {str(error).splitlines()[0]}"]

    def try_files(self, paths: Sequence[Path], folders: Sequence[Path], functions: Sequence[str]) -> list[str]:
        faults = []
        if unread := [path for path in paths if not os.access(path, os.R_OK)]:
            faults.append(f"{first_of(unread)} cannot be read. Is it on a shared file system, and mounted?")
        for folder in folders:
            try:
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                faults.append(f"{folder} cannot be written: {error.strerror}.")
        for function in functions:
            try:
                import_function(function)
            except (Exception, SystemExit) as error:  # importing runs the user's code
                faults.append(f"the function {function} cannot be imported: {type(error).__name__}: {error}")
        return faults

    def all_reduce(self, rank: int, ranks: int, store: StoreAddress) -> None:
        join_process_group(Membership(rank, ranks, store, on_gpu=bool(self._gpu)))
        values = torch.full((_SIDE, _SIDE), rank + 1, device=self._device)
        dist.all_reduce(values)
        if not bool((values == ranks * (ranks + 1) // 2).all()):
            raise RunError("the sum is wrong.")
