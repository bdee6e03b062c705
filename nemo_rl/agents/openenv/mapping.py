"""How the model's text and tool calls become actions, and observations text, unless the user says otherwise."""

import json
import re
from typing import Any

import jsonschema

from nemo_rl.environments.attempt import ToolCall

_FENCED = re.compile(r"^```[^\n`]*\n(.*?)\n?```", re.DOTALL | re.MULTILINE)
_FAULTS_OF_THE_SERVER = ("timeout", "transport_error")


class Actions:
    """The actions of a server, as its JSON schema describes them."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema
        self._fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(self._fields)
        self._only_field = needed[0] if len(needed) == 1 else None
        # An MCP environment declares one of OpenEnv's two MCP actions, or the base class, which has no field.
        kind = self._fields.get("type", {}).get("const")
        self.are_mcp = not self._fields or kind in ("call_tool", "list_tools")

    @property
    def instruction(self) -> str:
        """What the model must be told, if its plain text is not an action."""
        if self.are_mcp or self._takes_text:
            return ""
        whole = {"properties": self._fields, "required": self._schema.get("required", [])}
        wanted = self._fields[self._only_field] if self._only_field else whole
        if "$defs" in self._schema:
            wanted = wanted | {"$defs": self._schema["$defs"]}
        return f"Answer with only JSON that fits this schema: {json.dumps(wanted, ensure_ascii=False)}"

    def of(self, move: str | ToolCall, observation: dict[str, Any]) -> dict[str, Any] | None:
        """Raises `ValueError`, with words for the model, if the move is not an action."""
        if self.are_mcp:
            if isinstance(move, str):
                return None
            return {"type": "call_tool", "tool_name": move.name, "arguments": move.arguments}
        action = move.arguments if isinstance(move, ToolCall) else self._read(move)
        if error := next(jsonschema.Draft202012Validator(self._schema).iter_errors(action), None):
            raise ValueError(f"{error.message:.200}.")
        return dict(action)

    @property
    def _takes_text(self) -> bool:
        field = self._fields.get(self._only_field or "", {})
        return any(kind.get("type") == "string" and "enum" not in kind for kind in field.get("anyOf", [field]))

    def _read(self, text: str) -> Any:
        value: Any = (_FENCED.findall(text) or [text])[-1].strip()
        if self._takes_text:
            return {self._only_field: value if self._only_field in ("code", "command") else text.strip()}
        try:
            value = json.loads(value, parse_constant=str)
        except (ValueError, RecursionError):
            if not self._only_field:  # which may be a choice, written without quotes
                raise ValueError("the answer is not JSON.") from None
        return {self._only_field: value} if self._only_field else value


def observation_text(observation: dict[str, Any]) -> str:
    """A lone field is shown as it is, and several with their names. `metadata` is not for the model."""
    if {"tool_name", "result"} <= observation.keys():
        return _tool_result(observation)
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    shown = {name: _as_text(value) for name, value in fields.items() if value not in (None, "", [], {})}
    return "\n".join(text if len(fields) == 1 else f"{name}: {text}" for name, text in shown.items())


def tool_schemas(listed: dict[str, Any]) -> list[dict[str, Any]]:
    """The answer to `list_tools`, as Chat Completions writes tools."""
    if not listed.get("tools"):
        raise RuntimeError(f"the OpenEnv server has neither fields in its action nor tools: {listed!r:.200}")
    functions = (
        {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
        for tool in listed["tools"]
    )
    return [{"type": "function", "function": function} for function in functions]


def require_answered(observation: dict[str, Any]) -> None:
    """An MCP tool that timed out says nothing about the model's call."""
    error = observation.get("error")
    if isinstance(error, dict) and error.get("error_type") in _FAULTS_OF_THE_SERVER:
        raise ConnectionError(f"a tool of the OpenEnv server did not answer: {error.get('message')}")


def _tool_result(observation: dict[str, Any]) -> str:
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    result = observation["result"]
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", f"({part.get('type')})") for part in result["content"])
    return _as_text(result)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
