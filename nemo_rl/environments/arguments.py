"""A tool call's arguments as JSON values.

transformers can cast them too, but it follows no `$ref`, and reads no list as Jinja prints one: `[True, None]`.
"""

import ast
import json
import warnings
from typing import Any

from nemo_rl.data.chats import Schemas

MAX_DEPTH = 64
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def typed(name: str, texts: dict[str, str], tools: Schemas) -> dict[str, Any]:
    """For formats in which text stands bare. The schemas may be an agent's, and so of any shape."""
    functions = (tool.get("function", tool) for tool in tools)
    schema = next((_at(function, "parameters") for function in functions if _at(function, "name") == name), None)
    return {key: _value(text, _types(_at(schema, "properties", key), schema, set())) for key, text in texts.items()}


def require_portable(value: Any) -> None:
    """Raises `ValueError` for what Python reads and no reply could quote: NaN, half a surrogate pair, deep nesting."""
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    level = [value]
    for _ in range(MAX_DEPTH + 2):  # the call and its arguments are two levels
        level = [own.values() if isinstance(own, dict) else own for own in level if isinstance(own, dict | list)]
        if not (level := [item for items in level for item in items]):
            return
    raise ValueError("nested too deeply")


def _value(text: str, types: set[str]) -> Any:
    if types == {"string"}:
        return text
    for read in (json.loads, _python_literal):
        try:
            value = read(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last two from deep nesting
            continue
        is_allowed = _TYPES.get(type(value)) in types or (type(value) is int and "number" in types)
        return text if "string" in types and not is_allowed else value
    return text


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of odd escapes in what is just text
        return json.loads(json.dumps(ast.literal_eval(text.strip())))


def _types(schema: Any, root: Any, followed: set[str]) -> set[str]:
    """The JSON types that a schema names. Only references within `root` are followed."""
    if not isinstance(schema, dict):
        return set()
    types = {name for name in _listed(schema.get("type")) if isinstance(name, str)}
    values = _listed(schema.get("enum")) + [schema.get("const")] * ("const" in schema)
    types |= {_TYPES.get(type(value), "string") for value in values}
    if schema.get("nullable"):
        types.add("null")
    others = [other for key in ("anyOf", "oneOf", "allOf") for other in _listed(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#") and reference not in followed:
        followed.add(reference)
        others.append(_at(root, *reference.split("/")[1:]))
    return types.union(*(_types(other, root, followed) for other in others))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
