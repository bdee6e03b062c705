"""A delta refit's messages as files, for engines that NCCL cannot reach. The reader removes each one."""

import re
import secrets
import shutil
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nemo_rl.errors import RunError
from nemo_rl.files import writing_whole
from nemo_rl.refit.signals import Signals

VISIBLE_AFTER_S = 120.0  # a network file system may show a file late; NFS caches a folder for up to 60 s
_OURS = re.compile(r"refit_[0-9a-f]{16}")


@dataclass(frozen=True)
class SharedFolder:
    """One connection's folder. Its name is new, so that no file of an earlier connection is ever read."""

    path: Path

    @classmethod
    def replacing_earlier(cls, root: Path) -> "SharedFolder":
        """The caller holds `root`'s lock, so what is there is from a refit that was cut short."""
        for earlier in root.iterdir():
            if _OURS.fullmatch(earlier.name):
                shutil.rmtree(earlier, ignore_errors=True)  # a lost worker may still hold a file open
        return cls(root / f"refit_{secrets.token_hex(8)}")


class FolderLink:
    """From a sender to one engine worker. Both ends number the messages, and only one is there at a time."""

    def __init__(self, folder: SharedFolder, name: str, signals: Signals) -> None:
        self._signals, self._has_sent = signals, False
        self._paths = (folder.path / f"{name.replace(' ', '_')}.{number}.delta" for number in count())

    def send(self, message: Tensor) -> None:
        if self._has_sent:
            self._signals.wait()
        path, self._has_sent = next(self._paths), True
        try:
            with writing_whole(path, durable=False) as file:
                file.write(message.cpu().numpy().data)
        except OSError as error:
            raise RunError(f"the refit could not write {path}: {error.strerror}.") from None
        self._signals.give()

    def receive(self) -> Tensor:
        self._signals.wait()  # first, since a file system may remember that a file was missing
        path, deadline = next(self._paths), time.monotonic() + VISIBLE_AFTER_S
        try:
            while not path.exists() and time.monotonic() < deadline:
                time.sleep(0.1)
            message = torch.from_numpy(np.fromfile(path, np.uint8))
            path.unlink()
        except OSError as error:
            remedy = "Every node must be able to read and write policy.generation.delta_refit.shared_dir."
            raise RunError(f"the refit could not take {path}: {error.strerror}.\n  {remedy}") from None
        self._signals.give()
        return message

    def abort(self) -> None:
        self._signals.abort()
