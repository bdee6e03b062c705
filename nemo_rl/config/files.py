"""Reading a recipe file and its `defaults:` parents."""

import re
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from nemo_rl.config.paths import find_recipe
from nemo_rl.config.scalars import as_typed
from nemo_rl.config.schema.keys import types_of
from nemo_rl.config.tree import Tree, join, origin_of, walk
from nemo_rl.errors import UserError

MAX_BYTES = 256 << 10
MAX_VALUES = 5_000  # with aliases expanded
MAX_DEPTH = 20
MAX_FILES = 32
FLATTENED = "_flattened_"  # marks a file that `submit` merged from several


@dataclass(frozen=True)
class _Unquoted:
    """A scalar that YAML reads as a number or a boolean. The type of its key decides whether it stays text."""

    text: str
    parsed: bool | float


class _KeyWithoutValue(yaml.MarkedYAMLError):
    """An entry of a flow mapping that has no colon, as the `5` in `{threshold: 0,5}`."""


class _Loader(yaml.SafeLoader):
    """YAML as OmegaConf reads it: `1e-6` is a number, and a date is text."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise RecursionError
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def parse_flow_mapping_empty_value(self) -> Any:
        raise _KeyWithoutValue(problem_mark=self.peek_token().start_mark)  # type: ignore[union-attr]

    def unquoted(self, node: Any) -> _Unquoted:
        return _Unquoted(node.value, yaml.SafeLoader.yaml_constructors[node.tag](self, node))


for _kind in ("int", "float", "bool"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.unquoted)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_recipe(path: Path) -> Tree:
    """Merges a file with its parents. Later parents win over earlier ones, and the file itself wins over all."""
    files, layers = count(1), count(1)

    def inherit(path: Path, children: tuple[Path, ...]) -> Tree:
        if next(files) > MAX_FILES:
            raise UserError(f"{children[0]}: inherits from more than {MAX_FILES} files.\n  Flatten its `defaults:`.")
        file, tree, lineage = _read_file(path), Tree(), (*children, path.resolve())
        parents = file.values.pop("defaults", None) or []
        for name in parents if isinstance(parents, list) else [parents]:
            place = f"{file.origins['defaults'].place}: defaults"
            if not isinstance(name, str):
                raise UserError(f"{place}: {name} is not a path.\n  Give one file or a list; there are no groups.")
            try:
                parent = find_recipe(name, beside=path.parent)
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            if parent.resolve() in lineage:
                cycle = " -> ".join(link.name for link in (*lineage, parent))
                raise UserError(f"{place}: the files inherit from each other ({cycle}).\n  Remove one of the links.")
            tree.update(inherit(parent, lineage))
        layer = 0 if file.values.pop(FLATTENED, False) else next(layers)
        tree.update(Tree(file.values, {key: replace(origin, layer=layer) for key, origin in file.origins.items()}))
        return tree

    return inherit(path, ())


def _read_file(path: Path) -> Tree:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path}: larger than {MAX_BYTES >> 10} KiB.\n  Is this really a recipe?")
    try:
        loader = _Loader(path.read_bytes())
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path}: holds no keys.\n  A recipe is a YAML mapping, such as `grpo: {{seed: 1}}`.")
        lines = _key_lines(root, path)
        values = _typed(loader.construct_document(root), "")
    except _KeyWithoutValue as error:
        raise UserError(
            f"{path}:{error.problem_mark.line + 1}: an entry between {{ and }} is not `key: value`.\n"  # type: ignore[union-attr]
            "  Write a decimal point in a number, quote text that holds a comma, and put a space after each colon."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{path}:{line}: not valid YAML: {error.problem}.\n"
            "  Use plain spaces, not tabs or no-break spaces. "
            "Quote a value that holds `: `, `#` or a leading `{`, `[` or `*`."
        ) from None
    except (yaml.YAMLError, OSError, ValueError, KeyError) as error:
        raise UserError(f"{path}: cannot be read: {str(error).splitlines()[0]}.\n  Save it as UTF-8 YAML.") from None
    except RecursionError:
        raise UserError(f"{path}: nested more than {MAX_DEPTH} deep.\n  Is this really a recipe?") from None
    places = {key: f"{path}:{line}" for key, line in lines.items()}
    return Tree(values, {key: origin_of(places.get(key, str(path)), key, value) for key, value in walk(values)})


def _typed(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        names = (_typed_name(name, key) for name in value)
        return {name: _typed(child, join(key, name)) for name, child in zip(names, value.values(), strict=True)}
    if isinstance(value, list):
        return [_typed(child, join(key, index)) for index, child in enumerate(value)]
    return as_typed(key, value.text, value.parsed) if isinstance(value, _Unquoted) else value


def _typed_name(name: Any, section: str) -> Any:
    """A key's name is text, unless it is a plain integer in a free-form mapping, such as a token's id."""
    if not isinstance(name, _Unquoted):
        return name
    is_number = name.text.isdigit() and name.text == str(name.parsed) and types_of(join(section, name.text)) == [Any]
    return name.parsed if is_number else name.text


def _key_lines(root: yaml.MappingNode, path: Path) -> dict[str, int]:
    """The line of each dotted key. This also enforces the limits, before aliases are expanded in memory."""
    lines: dict[str, int] = {}

    def visit(node: yaml.Node, section: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            entries = [(str(name.value), name, child) for name, child in node.value]
        else:
            items = node.value if isinstance(node, yaml.SequenceNode) else []
            entries = [(str(index), child, child) for index, child in enumerate(items)]
        for name, mark, child in entries:
            key, line = join(section, name), mark.start_mark.line + 1
            if mark is not child and mark.tag.endswith(":null"):
                raise UserError(f"{path}:{line}: a key has no name.\n  Give it one, or remove the line.")
            if "." in name:
                raise UserError(f"{path}:{line}: {key}: a key cannot hold a dot.\n  Nest it, one name a line.")
            if key in lines:
                raise UserError(f"{path}:{line}: {key} is already set on line {lines[key]}.\n  Merge the two.")
            if len(lines) >= MAX_VALUES:
                raise UserError(f"{path}: more than {MAX_VALUES} values, aliases included.\n  Is this really a recipe?")
            lines[key] = line
            visit(child, key, depth + 1)

    visit(root, "", 0)
    return lines
