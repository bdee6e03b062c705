"""Copies of the code, so that a job that starts days later runs what was submitted."""

import contextlib
import itertools
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from nemo_rl.config.paths import CONFIGS
from nemo_rl.errors import UserError
from nemo_rl.launch.launcher import submitted_jobs
from nemo_rl.launch.site import Site, refuse_secret_in

_PACKAGE = Path(__file__).parents[1]


def next_folder(site: Site, name: str) -> Path:
    """The path of an unused folder for a submission, which is not made yet."""
    root = Path(site.snapshots).expanduser().resolve()
    stem = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[-100:]
    return next(path for number in itertools.count(1) if not (path := root / f"{stem}-{number:03d}").exists())


@contextlib.contextmanager
def kept_if_sent(snapshot: Path, *others: Path) -> Iterator[None]:
    """Makes a submission's folders, and removes them again if it fails before any job is sent."""
    new = {path for folder in (snapshot, *others) for path in (folder, *folder.parents) if not path.exists()}
    snapshot.mkdir(parents=True)  # this fails if another submission has just taken the name
    try:
        for folder in others:
            folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        if not submitted_jobs(snapshot):
            shutil.rmtree(snapshot)
            for folder in sorted(new, reverse=True):
                with contextlib.suppress(OSError):  # another submission may be using it
                    folder.rmdir()
        raise


def snapshot_package(destination: Path) -> None:
    """Copies nemo_rl as a wheel has it, whether this is a checkout or an installation."""
    shutil.copytree(_PACKAGE, destination / "nemo_rl", ignore=shutil.ignore_patterns("__pycache__"))
    (destination / ".gitignore").write_text("*\n")
    if not CONFIGS.is_relative_to(_PACKAGE):
        for name in ("configs", "models", "prompts"):
            shutil.copytree(CONFIGS.parent / name, destination / "nemo_rl" / "examples" / name)


def snapshot_checkout(root: Path, destination: Path) -> None:
    """Copies every file of a git checkout that is not ignored, as it is now."""
    for entry in _listed(root, "status", "--porcelain", "--untracked-files=all", "--no-renames"):
        if (file := root / entry[3:]).is_file() and not file.is_symlink():  # what is committed is no secret
            refuse_secret_in(file)
    for name in _listed(root, "ls-files", "--cached", "--others", "--exclude-standard"):
        if (root / name).is_file() or (root / name).is_symlink():  # not a submodule, and not deleted
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(root / name, destination / name, follow_symlinks=False)
    (destination / ".gitignore").write_text("*\n")


def _listed(root: Path, *words: str) -> list[str]:
    command = ["git", "-C", str(root), *words, "-z"]
    listing = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
    if listing.returncode:
        raise UserError(f"{root}: its files cannot be listed: {listing.stderr.strip()}\n  Run this in a git checkout.")
    return listing.stdout.split("\0")
