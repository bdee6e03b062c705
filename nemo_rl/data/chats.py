"""A row's prompt and tools, in the one form that chat templates expect."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from nemo_rl.data.json_rows import flaw_in
from nemo_rl.errors import UserError

Message = dict[str, Any]
Schemas = list[dict[str, Any]]

USUAL_ROLES = {"system", "user", "assistant"}
_ALIASES = {"human": "user", "gpt": "assistant", "ai": "assistant", "bot": "assistant", "model": "assistant"}
_OBJECTS = re.compile(r"""\s*+\[?\s*+\{\s*+['"]""")
_BLANK_OR_A_LIST = re.compile(r"\0\s*+(?:\0|\[\s*+\{)")
_CHAT_KEYS = [re.compile(rf"""['"](?:{names})['"]\s*+:""") for names in ("role|from", "content|value|tool_calls")]
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s++\{""")
_MAX_LITERAL_CHARACTERS = 4 << 20  # Python's parser takes a hundred times that in memory
_NOT_A_PROMPT = "the prompt is neither text nor messages", "A message has a role, and content that is text."
_EMPTY = "the prompt is empty", "Fill it in, or remove the row."


class BadRow(Exception):
    """A row cannot be read. The arguments are a cause and a remedy, and the caller adds the file and line."""

    def at(self, place: str) -> UserError:
        return UserError("{}: {}.\n  {}".format(place, *self.args))


def is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(name), str) for name in ("role", "content"))


def are_plain_texts(texts: Sequence[str]) -> bool:
    """Whether every text is a prompt as it stands: not blank, and not a chat written as text."""
    return not _BLANK_OR_A_LIST.search("\0".join(["", *texts, ""]))


def read_prompt(value: Any) -> tuple[list[Message], str | None]:
    """The prompt's messages and, separately, a final assistant message, which is the answer."""
    if isinstance(value, str):
        if not (start := value.lstrip()[:1]):
            raise BadRow(*_EMPTY)
        if start != "[" or not is_a_chat(value):
            return [{"role": "user", "content": value}], None
        value = from_text(value, "the chat")
    if not isinstance(value, list):
        if value is None or value != value:  # pandas has NaN for a blank cell
            raise BadRow(*_EMPTY)
        if isinstance(value, int | float):
            return [{"role": "user", "content": str(value)}], None
        raise BadRow(*_NOT_A_PROMPT)
    messages = list(map(read_message, value))
    answer = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None
    if not messages or not messages[-1]["content"].strip():
        raise BadRow(*_EMPTY)
    return messages, answer


def is_a_chat(value: Any) -> bool:
    """Whether a cell holds a list of messages, as it is or written as text."""
    if not isinstance(value, str):
        return isinstance(value, list)
    is_a_list = value.lstrip().startswith("[") and value.rstrip().endswith("]")
    return is_a_list and bool(_OBJECTS.match(value)) and all(key.search(value) for key in _CHAT_KEYS)


def read_message(value: Any) -> Message:
    if not isinstance(value, dict) or not isinstance(role := value.get("role"), str):
        raise BadRow(*_NOT_A_PROMPT)
    if len(value) == 2 and role in USUAL_ROLES and isinstance(value.get("content"), str):
        return value
    message = {key: item for key, item in value.items() if item is not None}  # templates ask `'tool_calls' in message`
    if calls := message.pop("tool_calls", None):
        calls = from_text(calls, "tool_calls") if isinstance(calls, str) else calls
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise BadRow("tool_calls is not a list of objects", "Mend or remove the row.")
        message["tool_calls"] = list(map(_with_arguments_read, calls))
    role = role.strip().lower()
    content = _content(message.get("content", "" if calls else None))
    return message | {"role": _ALIASES.get(role, role), "content": content}


def _content(value: Any) -> str:
    if isinstance(value, str | int | float):
        return str(value)
    if not isinstance(value, list):
        raise BadRow(*_NOT_A_PROMPT)
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in value]
    for part, text in zip(value, texts, strict=True):
        if not isinstance(text, str):
            raise BadRow(f"a part of a message is not text: {part!r:.60}", "Only text is trained on. Remove the part.")
    return "".join(texts)


def _with_arguments_read(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's format has a call's arguments as JSON text, and chat templates want the object."""
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_arguments_read(call["function"])}
    if isinstance(arguments := call.get("arguments"), str) and arguments.lstrip().startswith("{"):
        return call | {"arguments": from_text(arguments, "a call's arguments")}
    return call


def read_tools(value: Any) -> Schemas | None:
    """A row's tool schemas. A column `tools` that holds no objects, such as a list of names, is left to the reward."""
    value = _objects_read(value)
    tools = list(map(_objects_read, value)) if isinstance(value, list) else [value]
    if not any(isinstance(tool, dict) for tool in tools):
        return None
    for tool in tools:
        function = tool.get("function") or tool if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(f"a tool has no name: {tool!r:.60}", "Give each its JSON schema, or rename the column tools.")
    return tools


def _objects_read(value: Any) -> Any:
    return from_text(value, "tools") if isinstance(value, str) and _OBJECTS.match(value) else value


def tool_name(tool: dict[str, Any]) -> str:
    return str((tool.get("function") or tool)["name"])


def from_text(text: str, what: str) -> Any:
    """Parses JSON, or what pandas writes in a cell: a Python literal, or numpy's, whose lists have no commas."""
    try:
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            literal = text.strip()[:_MAX_LITERAL_CHARACTERS]
            value = ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, {", literal))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRow(f"{what} cannot be read from the text {text!r:.60}", "Write it as JSON.") from None
    if flaw := flaw_in(value):
        raise BadRow(flaw, "Mend or remove the row.")
    return value


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(child) for name, child in value.items() if child is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many messages, or characters, the two begin with alike."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (first, second) in pairs if first != second), min(len(one), len(other)))
