"""Removes from recipes the values that their parents already give. Comments and layout stay."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from nemo_rl.config.files import read_recipe
from nemo_rl.config.paths import find_recipe
from nemo_rl.errors import RunError, UserError
from nemo_rl.suites.steps import run

Entry = tuple[str, yaml.Node, yaml.Node]  # a dotted key, and the nodes of its name and value


def repeats(path: Path) -> list[Entry]:
    """A section that changes nothing counts as one."""
    own, root = read_recipe(path).values, yaml.compose(_text(path), yaml.SafeLoader)
    return list(_repeats(root, own, _inheriting(path, ""), ""))


def _repeats(section: yaml.Node, own: Any, inherited: Any, prefix: str) -> Iterator[Entry]:
    if not (isinstance(section, yaml.MappingNode) and isinstance(own, dict) and isinstance(inherited, dict)):
        return
    if any(key.value in ("_override_", "<<") for key, _ in section.value):  # nothing here falls back on the parent
        return
    for key, node in section.value:
        name = key.value
        if name in inherited and _exactly(own[name]) == _exactly(inherited[name]):
            yield prefix + name, key, node
        else:
            yield from _repeats(node, own.get(name), inherited.get(name), f"{prefix}{name}.")


def minimised(path: Path) -> str:
    text, entries = _text(path), repeats(path)
    spans = [(key.start_mark.index, node.end_mark.index) for _, key, node in entries]
    erased, previous_is_erased = [False] * len(text), False
    for token in yaml.scan(text):
        start, end = token.start_mark.index, token.end_mark.index
        is_comma = isinstance(token, yaml.FlowEntryToken)
        if start < end and (any(first <= start < last for first, last in spans) or (is_comma and previous_is_erased)):
            end = len(text) - len(text[end:].lstrip(" "))
            erased[start:end] = [True] * (end - start)
        previous_is_erased = erased[start] if start < end else previous_is_erased
    result, start = "", 0
    for line in text.splitlines(keepends=True):
        marks, start = erased[start : start + len(line)], start + len(line)
        rest = "".join(
            character for character, gone in zip(line, marks, strict=True) if not gone or character in "\r\n"
        )
        result += rest if rest.strip() or not any(marks) else ""
    try:
        is_same = _exactly(_inheriting(path, _without_parents(result))) == _exactly(read_recipe(path).values)
    except (UserError, yaml.YAMLError):
        is_same = False
    if not is_same:
        keys = ", ".join(name for name, _, _ in entries)
        raise UserError(f"{path}: an anchor or alias ties its repeated keys to others.\n  Remove {keys} by hand.")
    return result


def _inheriting(path: Path, text: str) -> dict[str, Any]:
    """What the loader makes of `text`, which has no `defaults`, under the parents of `path`."""
    listed = yaml.safe_load(_text(path)).get("defaults") or []
    names = listed if isinstance(listed, list) else [listed]
    parents = [str(find_recipe(name, path.parent).resolve()) for name in names]
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "recipe.yaml").write_text(yaml.safe_dump({"defaults": parents}) + text)
        return read_recipe(Path(scratch) / "recipe.yaml").values


def _without_parents(text: str) -> str:
    root = yaml.compose(text, yaml.SafeLoader)
    kept = [(key, node) for key, node in root.value if key.value != "defaults"]
    return yaml.serialize(yaml.MappingNode(root.tag, kept, flow_style=False)) if kept else ""


def _exactly(value: Any) -> str:
    """Unlike `==`, this tells 1 from 1.0 and from true."""
    return yaml.safe_dump(value, sort_keys=True)


def _text(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8.\n  Save it as UTF-8.") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--check", action="store_true", help="change nothing, and exit with 1 if a value repeats")
    arguments = parser.parse_args()
    found = {path: repeats(path) for path in map(find_recipe, arguments.recipes)}
    for path, entries in found.items():
        if entries and not arguments.check:
            path.write_bytes(minimised(path).encode())
        for name, key, _ in entries:
            print(f"{path}:{key.start_mark.line + 1}: {name} {'repeats its parent' if arguments.check else 'removed'}")
    if arguments.check and any(found.values()):
        raise RunError("Run this again without --check to remove them.")


if __name__ == "__main__":
    run(main)
