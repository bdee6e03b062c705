"""Reading tool calls out of a response. The chat template decides the format: the one in which it writes a call."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from nemo_rl.config.problems import refuse
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.attempt import ToolCall
from nemo_rl.environments.tools import Toolbox, fits
from nemo_rl.records.reasoning import final_answer

Parameters = Mapping[str, Mapping[str, Any]]
Reader = Callable[[str], list[ToolCall]]
_UNREADABLE = ToolCall("", {})
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def reader_for(tokenizer: Tokenizer, toolbox: Toolbox) -> Reader:
    if not toolbox.schemas:
        return lambda text: []
    name, schema = next(iter(toolbox.parameters.items()))
    example = ToolCall(name, dict.fromkeys(schema["properties"], "some text"))
    written = tokenizer.as_the_model_calls(example.name, example.arguments, toolbox.schemas)
    for read in (_tagged_json, _keys_and_values, _functions_and_parameters, _bare_json):
        if list(read(toolbox.parameters, written)) == [example]:
            return partial(_all_calls, read, toolbox.parameters)
    cause = f"It writes no tool calls, or in a format that is not known here: {written!r:.200}."
    remedy = "Use a template with Qwen's, GLM's or Llama's format, or remove `tools` and read the calls in a `step`."
    raise refuse("policy.tokenizer.chat_template", cause, remedy)


def _all_calls(read: Callable[[Parameters, str], Iterator[ToolCall]], tools: Parameters, text: str) -> list[ToolCall]:
    calls = read(tools, final_answer(text))  # a call that is only in the reasoning is not made
    # JSON can escape half of a surrogate pair, which no reply could quote.
    return [_UNREADABLE if _SURROGATE.search(json.dumps(vars(call), ensure_ascii=False)) else call for call in calls]


def _tagged(text: str) -> list[str]:
    return [part.partition("</tool_call>")[0] for part in text.split("<tool_call>")[1:]]


def _tagged_json(tools: Parameters, text: str) -> Iterator[ToolCall]:
    """The format of Qwen2.5 and Qwen3."""
    return (_from_json(body.strip(), "arguments") for body in _tagged(text))


def _bare_json(tools: Parameters, text: str) -> Iterator[ToolCall]:
    """The format of Llama 3, which makes one call a turn."""
    if start := re.search(r'\{\s*"(name|type)"', text):
        yield _from_json(text[start.start() :], "parameters")


def _keys_and_values(tools: Parameters, text: str) -> Iterator[ToolCall]:
    """The format of GLM."""
    for body in _tagged(text):
        name, *entries = body.split("<arg_key>")
        pairs = [re.fullmatch(r"([^<]*)</arg_key>\s*<arg_value>(.*)</arg_value>\s*", entry, re.S) for entry in entries]
        yield _from_pairs(tools, name.strip(), pairs)


def _functions_and_parameters(tools: Parameters, text: str) -> Iterator[ToolCall]:
    """The format of Qwen3-Coder and Qwen3.5."""
    for body in _tagged(text):
        head, *entries = body.partition("</function>")[0].split("<parameter=")
        pairs = [re.fullmatch(r"([^>]*)>\n?(.*?)\n?</parameter>\s*", entry, re.S) for entry in entries]
        name = re.fullmatch(r"\s*<function=([^>]*)>\s*", head)
        yield _from_pairs(tools, name[1], pairs) if name else _UNREADABLE


def _from_json(text: str, key: str) -> ToolCall:
    try:
        call, _ = json.JSONDecoder().raw_decode(text)
        name, arguments = call["name"], call.get(key, {})
    except (ValueError, TypeError, KeyError, RecursionError):
        return _UNREADABLE
    return ToolCall(name, arguments) if isinstance(name, str) and isinstance(arguments, dict) else _UNREADABLE


def _from_pairs(tools: Parameters, name: str, pairs: list[re.Match[str] | None]) -> ToolCall:
    if not all(pairs):
        return _UNREADABLE
    properties = tools.get(name, {}).get("properties", {})
    texts = {pair[1].strip(): pair[2] for pair in pairs if pair}
    return ToolCall(name, {key: _value(text, properties.get(key, {})) for key, text in texts.items()})


def _value(text: str, schema: dict[str, Any]) -> Any:
    """Text stands bare in these formats. Other values are JSON, or Python's `True` and `None` as Jinja prints them."""
    for read in (json.loads, _python_literal):
        try:
            value = read(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last two from deep nesting
            continue
        is_text = isinstance(value, str) or not fits(value, schema)
        return text if is_text and schema and fits(text, schema) else value
    return text


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of odd escapes in what is just text
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
