"""Moves a submodule's pin forward to a release's tag.

git knows a submodule's commit and uv.lock a package's version. tools/pins.json says which belongs to which, so that the
two can be compared without a network.
"""

import argparse
import subprocess
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_rl.errors import RunError, UserError
from nemo_rl.suites.files import read_record, write_record
from nemo_rl.suites.steps import run

PINS = "tools/pins.json"


def disagreements(root: Path) -> Iterator[str]:
    pins, links = _pins(root), _links(root)
    locked = {package["name"]: package.get("version") for package in _lock(root)["package"]}
    for path in sorted(links.keys() ^ pins.keys()):
        yield f"{path} is {'a submodule, and not in' if path in links else 'not a submodule, but is in'} {PINS}."
    for path in sorted(links.keys() & pins.keys()):
        pin = pins[path]
        if links[path] != pin["commit"]:
            yield f"{path} is at {links[path]}, and version {pin['version']} is {pin['commit']}."
        version = locked.get(pin["package"])
        if version != pin["version"] and not (version is None and pin.get("optional")):
            yield f"{path} is version {pin['version']}, and uv.lock has {pin['package']} {version or 'nowhere'}."


def bump(root: Path, path: str, tag: str) -> None:
    pins, links = _pins(root), _links(root)
    if path not in pins or path not in links:
        raise UserError(f"{path}: not a pinned submodule.\n  Give one of: {', '.join(pins)}.")
    pin, old = pins[path], links[path]
    if not tag.startswith(pin["tag_prefix"]):
        raise UserError(f"{tag}: not a release's tag, so uv.lock could not match it.\n  Give {pin['tag_prefix']}X.Y.Z.")
    url = _git(root, "config", "--file", ".gitmodules", f"submodule.{path}.url")
    with tempfile.TemporaryDirectory() as scratch:
        history = Path(scratch)
        _git(root, "clone", "--quiet", "--bare", "--filter=tree:0", "--", url, scratch)
        if tag not in _git(history, "tag").split("\n"):
            raise UserError(f"{tag}: {url} has no such tag.\n  `git ls-remote --tags {url}` lists them.")
        new = _git(history, "rev-parse", f"refs/tags/{tag}^{{commit}}")
        if old not in _git(history, "rev-list", new).split():
            raise UserError(
                f"{path}: {tag} does not hold the pinned commit {old[:10]}, so this is not a fast-forward.\n"
                "  Choose a later tag of the same line. Nothing was changed."
            )
    pin.update(version=tag.removeprefix(pin["tag_prefix"]), commit=new)
    _git(root, "update-index", "--cacheinfo", f"160000,{new},{path}")
    write_record(root / PINS, {"submodules": pins})
    _git(root, "add", PINS)
    print(f"Staged {path} at {tag} ({new[:10]}).")
    if (root / path / ".git").exists():  # `git commit -a` would stage the old commit again
        print(f"Now run: git submodule update --checkout {path}")
    if any(package["name"] == pin["package"] for package in _lock(root)["package"]):
        print(f"Now run: uv add {pin['package']}=={pin['version']}")


def _pins(root: Path) -> dict[str, dict[str, Any]]:
    return read_record(root / PINS, "submodules")["submodules"]


def _lock(root: Path) -> dict[str, Any]:
    return tomllib.loads((root / "uv.lock").read_text())


def _links(root: Path) -> dict[str, str]:
    entries = (line.split(maxsplit=3) for line in _git(root, "ls-files", "--stage").split("\n"))
    return {path: commit for mode, commit, _, path in entries if mode == "160000"}


def _git(folder: Path, *arguments: str) -> str:
    result = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise RunError(f"git {' '.join(arguments)} failed: {result.stderr.strip()}")
    return result.stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description="Move a submodule's pin forward to a release's tag, and stage it.")
    parser.add_argument("submodule", help="such as 3rdparty/Megatron-LM")
    parser.add_argument("tag", help="such as core_v0.19.1")
    arguments = parser.parse_args()
    bump(Path(_git(Path(), "rev-parse", "--show-toplevel")), arguments.submodule.rstrip("/"), arguments.tag)


if __name__ == "__main__":
    run(main)
