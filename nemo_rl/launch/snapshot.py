"""Copies of the code, so that a job that starts days later runs what was submitted."""

import itertools
import re
import shutil
import subprocess
from pathlib import Path

from nemo_rl.config.paths import CONFIGS
from nemo_rl.errors import UserError
from nemo_rl.launch.site import Site

_PACKAGE = Path(__file__).parents[1]


def next_folder(site: Site, name: str) -> Path:
    """The path of an unused folder for a submission, which is not made yet."""
    root = Path(site.snapshots).expanduser().resolve()
    stem = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[-100:]
    return next(path for number in itertools.count(1) if not (path := root / f"{stem}-{number:03d}").exists())


def snapshot_package(destination: Path) -> None:
    """Copies nemo_rl as a wheel has it, whether this is a checkout or an installation."""
    shutil.copytree(_PACKAGE, destination / "nemo_rl", ignore=shutil.ignore_patterns("__pycache__"))
    (destination / ".gitignore").write_text("*\n")
    if not CONFIGS.is_relative_to(_PACKAGE):
        for name in ("configs", "models", "prompts"):
            shutil.copytree(CONFIGS.parent / name, destination / "nemo_rl" / "examples" / name)


def snapshot_checkout(root: Path, destination: Path) -> None:
    """Copies every file of a git checkout that is not ignored, as it is now."""
    command = ["git", "-C", str(root), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listing = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
    if listing.returncode:
        raise UserError(f"{root}: its files cannot be listed: {listing.stderr.strip()}\n  Run this in a git checkout.")
    for name in listing.stdout.split("\0"):
        if (root / name).is_file() or (root / name).is_symlink():  # not a submodule, and not deleted
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(root / name, destination / name, follow_symlinks=False)
    (destination / ".gitignore").write_text("*\n")
