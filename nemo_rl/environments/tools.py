"""Python functions as tools: how the model is told of them, and whether a call fits one."""

import json
from collections.abc import Callable
from typing import Any

import jsonschema

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.secrets import concealed
from nemo_rl.environments.attempt import ToolCall
from nemo_rl.environments.functions import checked_import

_BASE = jsonschema.Draft202012Validator  # which takes 3.0 for an integer, as Python does not
_Validator = jsonschema.validators.extend(
    _BASE, type_checker=_BASE.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
)


class Toolbox:
    def __init__(self, name: str, config: EnvConfig) -> None:
        self.schemas: list[dict[str, Any]] = []
        self.paths: dict[str, str] = {}
        self.parameters: dict[str, dict[str, Any]] = {}  # the JSON schema of each tool's parameters
        for index, path in enumerate(config.tools):
            schema = _schema(checked_import(key := f"env.{name}.tools.{index}", path), key)
            if (tool := schema["function"]["name"]) in self.paths:
                raise refuse(key, f"Another tool is called {tool} too.", "Rename one of them.")
            self.schemas.append(schema)
            self.paths[tool], self.parameters[tool] = path, schema["function"]["parameters"]

    def mistake_in(self, call: ToolCall) -> str | None:
        if not call.name:
            return "the tool call could not be read."
        if call.name not in self.paths:
            return f"there is no tool {call.name:.80}. The tools are: {', '.join(self.paths)}."
        return _mistake(call.arguments, self.parameters[call.name] | {"additionalProperties": False})


def _mistake(value: Any, schema: dict[str, Any]) -> str | None:
    errors = _Validator(schema).iter_errors(value)
    return next((f"{e.message:.200}." for e in errors if not (e.instance is None and e.schema.get("nullable"))), None)


def _schema(function: Callable[..., Any], key: str) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as utils

    try:
        return dict(utils.get_json_schema(function))
    except (utils.DocstringParsingException, utils.TypeHintParsingException, TypeError) as error:
        remedy = "Give it type hints, and a docstring that lists each parameter under `Args:`."
        raise refuse(key, f"It cannot be described to the model: {error}", remedy) from None


def as_text(result: Any) -> str:
    if isinstance(result, ValueError):
        return concealed(f"Error: {result}")
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
