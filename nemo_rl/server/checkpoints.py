"""The server's saved adapters, in adapters/OWNER/RUN/KIND/NAME/NUMBER. OWNER is the digest of an API key.

A save appears, and a checkpoint disappears, by one rename. Saving over a name adds a higher number, which wins, so no
moment leaves the name without a whole state. The files under one number never change.
"""

import contextlib
import json
import logging
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pydantic

from nemo_rl.checkpointing.checkpoint import lora_from_json, lora_to_json
from nemo_rl.checkpointing.store import fsync
from nemo_rl.models.lora import Lora
from nemo_rl.server import limits
from nemo_rl.server.errors import ApiError, NotFound

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD = "checkpoint.json"
STATE, SAMPLER, EXTERNAL = KINDS = "weights", "sampler_weights", "external_weights"
_NAME = re.compile(r"\w[\w.=+-]{0,127}", re.ASCII)
_RUN = re.compile(r"[0-9a-f]{32}:train:[0-9]{1,18}")


@dataclass(frozen=True)
class Address:
    """A checkpoint's name. Each part is one harmless file name, so that none leads out of the server's folder."""

    owner: str
    run: str
    kind: str
    name: str

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            remedy = "Use up to 128 letters, digits and characters of _.=+-, and start with a letter or a digit."
            raise ApiError(f"{self.name[:200]!r} is not a checkpoint's name.", remedy)
        if self.kind not in KINDS or not _RUN.fullmatch(self.run):
            raise _not_a_path(self.path)

    @classmethod
    def parse(cls, owner: str, path: str) -> "Address":
        if not (match := re.fullmatch(r"tinker://([^/]*)/([^/]*)/(.*)", path, re.DOTALL)):
            raise _not_a_path(path)
        return cls(owner, *match.groups())

    @property
    def path(self) -> str:
        return f"tinker://{self.run}/{self.kind}/{self.name}"


@pydantic.dataclasses.dataclass(frozen=True, config={"extra": "forbid"})
class AdapterRecord:
    """The stored format of checkpoint.json. `lora_to_json` is the format of `lora`."""

    base_model: str
    lora: Lora
    updates: int
    time: float
    expires: float | None
    user_metadata: dict[str, str] | None

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires < time.time()


@dataclass(frozen=True)
class SavedAdapter:
    address: Address
    folder: Path
    record: AdapterRecord
    size: int  # in bytes


class AdapterCheckpoints:
    """The store of saved adapters. It is thread-safe."""

    def __init__(self, root: Path) -> None:
        self._root, self.scratch = root / "adapters", root / "tmp_server"
        self._lock = threading.Lock()
        if self.scratch.exists():
            shutil.rmtree(self.scratch)  # an earlier server's unfinished saves and idle adapters
        self.scratch.mkdir()

    def find(self, address: Address) -> SavedAdapter:
        with self._lock:
            folders = self._versions(address)
            if not folders or (record := _read_record(folders[-1], address)).has_expired:
                raise _absent(address)
            return SavedAdapter(
                address, folders[-1], record, sum(file.stat().st_size for file in folders[-1].iterdir())
            )

    def of(self, owner: str) -> list[SavedAdapter]:
        """An owner's checkpoints, newest first. One with an unreadable record is left out; loading it says why."""
        found = []
        for address in self._addresses(owner):
            with contextlib.suppress(ApiError):
                found.append(self.find(address))
        return sorted(found, key=lambda saved: -saved.record.time)

    def draft(self, address: Address, overwrites: bool) -> Path:
        """Checks that the save is allowed, and returns a folder for its files."""
        with contextlib.suppress(NotFound):
            if not overwrites and self.find(address):
                raise ApiError(f"{address.path} exists already.", "Choose another name, or delete that one.")
        if not self._versions(address) and len(list(self._addresses(address.owner))) >= limits.CHECKPOINTS:
            raise ApiError(f"This key has {limits.CHECKPOINTS} checkpoints, which is the limit.", "Delete some.")
        (folder := self.scratch / uuid.uuid4().hex).mkdir()
        return folder

    def commit(self, draft: Path, address: Address, record: AdapterRecord) -> None:
        """When this returns, the checkpoint would outlast a loss of power."""
        fields = {"format_version": FORMAT_VERSION, **vars(record), "lora": lora_to_json(record.lora)}
        (draft / RECORD).write_text(json.dumps(fields, indent=2))
        fsync(*draft.iterdir(), draft)
        with self._lock:
            folder, earlier = self._folder(address), self._versions(address)
            folder.mkdir(parents=True, exist_ok=True)
            draft.rename(folder / str(int(earlier[-1].name) + 1 if earlier else time.time_ns()))
            fsync(folder, *folder.parents[:5])
            trash = [self._set_aside(version) for version in earlier]
        for version in trash:
            shutil.rmtree(version)

    def delete(self, address: Address) -> None:
        with self._lock:
            if not self._versions(address):
                raise _absent(address)
            trash = self._set_aside(self._folder(address))
            fsync(self._folder(address).parent)
        shutil.rmtree(trash)

    def delete_expired(self) -> None:
        for address in self._addresses("*"):
            with self._lock, contextlib.suppress(ApiError):
                if (folders := self._versions(address)) and _read_record(folders[-1], address).has_expired:
                    shutil.rmtree(self._set_aside(self._folder(address)))
                    logger.info("%s has expired, and is deleted.", address.path)

    def _addresses(self, owner: str) -> Iterator[Address]:
        for folder in self._root.glob(f"{owner}/*/*/*/"):
            with contextlib.suppress(ApiError):  # not a folder of ours
                yield Address(*folder.parts[-4:])

    def _folder(self, address: Address) -> Path:
        return self._root / address.owner / address.run / address.kind / address.name

    def _versions(self, address: Address) -> list[Path]:
        numbered = (path for path in self._folder(address).glob("*") if path.name.isdecimal())
        return sorted(numbered, key=lambda path: int(path.name))

    def _set_aside(self, folder: Path) -> Path:
        return folder.rename(self.scratch / uuid.uuid4().hex)


def _read_record(folder: Path, address: Address) -> AdapterRecord:
    try:
        fields = json.loads((folder / RECORD).read_bytes())
        if (version := fields.pop("format_version")) > FORMAT_VERSION:
            cause = f"{address.path} has format {version}, and this server reads {FORMAT_VERSION}."
            raise ApiError(cause, "Upgrade it.")
        return AdapterRecord(**fields | {"lora": lora_from_json(fields["lora"])})
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        raise ApiError(f"The {RECORD} of {address.path} cannot be read.", "Use another checkpoint.") from None


def _absent(address: Address) -> NotFound:
    return NotFound(f"This key has no checkpoint {address.path}.", "list_user_checkpoints gives those that it has.")


def _not_a_path(path: str) -> ApiError:
    remedy = "Use the tinker://RUN/KIND/NAME that a save returned."
    return ApiError(f"{path[:200]!r} is not a checkpoint's path.", remedy)
