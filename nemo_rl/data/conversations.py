"""The rows of SFT, DPO and reward models, and their messages in one form, whichever a file has them in."""

from dataclasses import dataclass
from typing import Any

from nemo_rl.data.chats import BadRow, Message, Schemas, from_text, is_a_chat, read_message, tool_name

MAX_MESSAGES = 4096
REASONING = ("reasoning_content", "reasoning", "thinking")  # the first is ours
_ROLES = ("system", "user", "assistant", "tool", "ipython", "environment")
_ALIASES = {"developer": "system", "function": "tool", "function_response": "tool", "observation": "tool"}
_TRAIN_SWITCHES = ("train", "training", "loss")  # other trainers' names for a weight of 0 or 1
_MEND = "Mend or remove the row."


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    trained: tuple[int, ...]  # the indices of the assistant's messages that are learnt
    tools: Schemas | None = None
    place: str = ""  # the file and line
    dataset: str = ""
    is_plain_text: bool = False  # its two messages are the halves of one text, which takes no chat template

    @property
    def gold(self) -> str:
        return str(self.messages[self.trained[-1]]["content"])

    @property
    def prompt(self) -> list[Message]:
        """What the last trained turn answers."""
        return self.messages[: self.trained[-1]]


@dataclass(frozen=True, slots=True)
class Pair:
    """Two conversations that are the same up to their first trained turn."""

    chosen: Conversation
    rejected: Conversation

    @property
    def place(self) -> str:
        return self.chosen.place

    @property
    def dataset(self) -> str:
        return self.chosen.dataset

    @property
    def gold(self) -> str:
        return self.chosen.gold

    @property
    def messages(self) -> list[Message]:
        return self.chosen.messages + self.rejected.messages[self.rejected.trained[0] :]

    @property
    def prompt(self) -> list[Message]:
        return self.chosen.messages[: self.chosen.trained[0]]


OfflineRow = Conversation | Pair


def is_blank(value: Any) -> bool:
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def read_messages(value: Any, role: str, tools: Schemas | None, column: str) -> list[Message]:
    """The messages in a cell. Plain text is one message, with this `role`."""
    if isinstance(value, str) and is_a_chat(value):
        value = from_text(value, column)
    if is_blank(value):
        return []
    if isinstance(value, str | int | float):
        return [{"role": role, "content": str(value)}]
    values = value if isinstance(value, list) else [value]
    if len(values) > MAX_MESSAGES:
        raise BadRow(f"{column} has over {MAX_MESSAGES} messages", "Split or remove the row.")
    messages = []
    for number, written in enumerate(values, start=1):
        try:
            messages.append(_message(written, tools or []))
        except BadRow as error:
            raise BadRow(f"in message {number} of {column}, {error.args[0]}", error.args[1]) from None
    return messages


def _message(written: Any, tools: Schemas) -> Message:
    if not isinstance(written, dict):
        raise BadRow(f"{written!r:.60} is not an object", "A message has a role and content, or from and value.")
    if len(written) == 2 and written.get("role") in _ROLES and isinstance(written.get("content"), str):
        return written
    names = {"from": "role", "value": "content", "function_call": "tool_calls"}  # ShareGPT's, and OpenAI's older one
    message: Message = {str(names.get(name, name)): value for name, value in written.items() if value is not None}
    if not isinstance(role := message.get("role"), str):
        raise BadRow(f"there is no role, only {', '.join(map(str, written)):.200}", "Give it role, or from.")
    if role.strip().lower() in ("function_call", "tool_call"):
        message |= {"role": "assistant", "tool_calls": message.pop("content", None)}
    calls = message.pop("tool_calls", None)
    reasonings = [message.pop(name, None) for name in REASONING]
    reasoning = next((text for text in reasonings if not is_blank(text)), None)
    if not isinstance(reasoning, str | None):
        raise BadRow("the reasoning is not text", _MEND)
    content = message.get("content", "" if calls or reasoning or written.keys() & {"content", "value"} else None)
    if content is None or isinstance(content, dict):
        raise BadRow(f"the content is {'missing' if content is None else 'an object'}", "Give it as text.")
    message = read_message(message | {"content": content})
    message["role"] = _ALIASES.get(message["role"], message["role"])
    if message["role"] not in _ROLES:
        raise BadRow(f"the role {role!r:.60} is unknown", "Use system, user, assistant or tool.")
    if any(message.get(name) is False for name in _TRAIN_SWITCHES):
        message["weight"] = 0
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"the weight is {message['weight']!r:.60}", "Use 1 to train on the message, and 0 not to.")
    if not is_blank(calls):
        calls = from_text(calls, "the tool calls") if isinstance(calls, str) else calls
        message["tool_calls"] = [_call(call, tools) for call in (calls if isinstance(calls, list) else [calls])]
    return message | ({REASONING[0]: reasoning} if reasoning else {})


def _call(call: Any, tools: Schemas) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise BadRow(f"a tool call has no name: {call!r:.60}", _MEND)
    arguments: Any = next((function[key] for key in ("arguments", "parameters") if not is_blank(function.get(key))), {})
    if isinstance(arguments, str):
        arguments = from_text(arguments, f"the arguments of {name}")
    elif isinstance(arguments, dict):  # a file that has been through Arrow has nulls for other calls' arguments
        declared = _parameters_of(name, tools)
        arguments = {key: value for key, value in arguments.items() if value is not None or key in declared}
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {name} are not an object: {arguments!r:.60}", _MEND)
    own_id = {} if call.get("id") is None else {"id": call["id"]}
    return own_id | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _parameters_of(name: str, tools: Schemas) -> list[str]:
    match next((tool.get("function") or tool for tool in tools if tool_name(tool) == name), None):
        case {"parameters": {"properties": dict(properties)}}:
            return list(properties)
    return []


def without_gaps(schema: Any) -> Any:
    """A tool's schema without the nulls that Arrow leaves in a file. Only a default or a constant can be null."""
    if isinstance(schema, dict):
        kept = (name for name, child in schema.items() if child is not None or name in ("default", "const"))
        return {name: without_gaps(schema[name]) for name in kept}
    return list(map(without_gaps, schema)) if isinstance(schema, list) else schema
