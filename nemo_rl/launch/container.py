"""Where a path leads inside a job's container, worked out from its mounts as pyxis and ray.sub make them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_MAX_LINKS = 40  # Linux's limit


@dataclass(frozen=True)
class Mount:
    source: Path | None  # None for tmpfs and umount, which mount no folder of this machine
    target: Path
    read_only: bool = False


def read_mounts(lists: Iterable[str], workdir: Path) -> list[Mount]:
    """Each list is SOURCE[:TARGET[:FLAG+FLAG]],..."""
    mounts = []
    for text in filter(None, ",".join(lists).split(",")):
        source, target, flags = [*text.split(":"), "", ""][:3]
        folder = None if source in ("tmpfs", "umount") else workdir / source
        mounts.append(Mount(folder, Path(os.path.normpath(workdir / (target or source))), "ro" in flags.split("+")))
    return mounts


@dataclass(frozen=True)
class Container:
    mounts: tuple[Mount, ...]  # a later one hides an earlier one

    def mount_of(self, path: Path) -> Mount | None:
        return next((mount for mount in reversed(self.mounts) if path.is_relative_to(mount.target)), None)

    def on_host(self, path: Path) -> Path | None:
        """This machine's name for a resolved path, or None if the path belongs to the image."""
        mount = self.mount_of(path)
        return Path(os.path.realpath(mount.source), path.relative_to(mount.target)) if mount and mount.source else None

    def resolve(self, path: Path) -> Path:
        """`realpath` in the container: a link counts only if it is mounted, and its target is a container path."""
        done, rest, links = Path("/"), list(path.parts), 0
        while rest:
            part = rest.pop(0)
            done = done.parent if part == ".." else done / part
            if links < _MAX_LINKS and (link := self.on_host(done)) and os.path.islink(link):  # noqa: PTH114
                done, rest, links = done.parent, [*link.readlink().parts, *rest], links + 1
        return done
