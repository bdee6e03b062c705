"""Parsing a response into content, reasoning and tool calls, in the format in which the chat template writes a call."""

import re
from dataclasses import dataclass
from functools import cached_property

from transformers.utils import chat_parsing

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.data.chats import Message, Schemas
from nemo_rl.data.dialects import ASKING, CLOSE, QUESTION, Dialect
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.arguments import require_portable, typed
from nemo_rl.environments.attempt import ToolCall
from nemo_rl.environments.response_formats import FORMATS, PLAIN, ResponseFormat
from nemo_rl.records.reasoning import opening_of, response_text
from nemo_rl.records.trajectory import Tokens

MAX_REGIONS = 1000  # the parser searches the rest of the text for each, and a policy can get stuck on one mark
_OPENINGS = re.compile(
    r"<think>|<tool_call>|<\|(?:channel|start|end|return)\|>|<.tool.call(?:.begin|s.)|DSML.(?:invoke |function_calls)"
)
_UNREADABLE = ToolCall("", {})

_EXAMPLE = ToolCall("the_tool", {"text": "some text", "number": 7})
_CALL = {"id": "call00001", "type": "function", "function": vars(_EXAMPLE)}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_PROPERTIES = {"text": {"type": "string", "description": "A."}, "number": {"type": "integer", "description": "B."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = [{"type": "function", "function": {"name": _EXAMPLE.name, "description": "C.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class ParsedResponse:
    content: str  # with the text of each malformed call
    reasoning: str
    attempted_calls: list[ToolCall]  # in order; a malformed one has no name

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for call in self.attempted_calls if call.name]

    @property
    def malformed_calls(self) -> int:
        return len(self.attempted_calls) - len(self.tool_calls)


class ResponseParser:
    """Make one for a tokenizer, and keep it: finding the format renders the template several times."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def parse(self, response: Tokens, context: Tokens, tools: Schemas) -> ParsedResponse:
        """Only the end of `context` is read, where the template may have opened the reasoning."""
        hf = self._tokenizer.hf
        return self.parse_text(opening_of(hf, context) + response_text(hf, response), tools)

    def parse_text(self, text: str, tools: Schemas) -> ParsedResponse:
        """`text` is an engine's, after `opening_of` its context. Without `tools`, what looks like a call is content."""
        if tools:
            self.require_calls()
        return _parse(self._format, text, tools)

    def require_calls(self) -> None:
        if self._format is PLAIN:
            cause = f"It writes no tool calls, or in a format that is not known here: {self._example!r:.200}."
            remedy = (
                "Use a template with the format of Qwen, GLM, Llama 3, DeepSeek, Kimi or gpt-oss, "
                "or offer no tools and read the calls in your own code."
            )
            raise refuse("policy.tokenizer.chat_template", cause, remedy)

    @cached_property
    def _format(self) -> ResponseFormat:
        return next((form for form in FORMATS if _parse(form, self._example, _TOOLS).tool_calls == [_EXAMPLE]), PLAIN)

    @cached_property
    def _example(self) -> str:
        """The text that an engine would return for the example, with the template's words around it."""
        tokenizer = self._tokenizer
        try:
            chat = tokenizer.render(Dialect(tokenizer).adapted([ASKING, _CALLING]), _TOOLS, "a tool call", False)
        except RecipeError:  # it may still serve requests without tools
            return ""
        return response_text(tokenizer.hf, tokenizer.tokens_of(chat.rpartition(QUESTION)[2], "a tool call", True))


def _parse(form: ResponseFormat, text: str, tools: Schemas) -> ParsedResponse:
    if len(_OPENINGS.findall(text)) > MAX_REGIONS:
        return ParsedResponse(text, "", [_UNREADABLE] if tools else [])
    parser = chat_parsing.ResponseParser(form.regions(with_calls=bool(tools)), prefix="")
    events = parser.feed(text) + parser.finalize()[1]
    reasoning: list[str] = []
    answer: list[tuple[str, str]] = []  # each region's field and text
    for field, region in ((e["field"], "".join(e["value"])) for e in events if e["type"] == "region_close"):
        if field == "reasoning":
            reasoning.append(region)
        elif field == "content" and CLOSE in region:  # it closes reasoning that nothing opened
            thought, _, rest = region.rpartition(CLOSE)
            reasoning.append("".join(earlier for _, earlier in answer) + thought)
            answer = [(field, rest)]
        else:
            answer.append((field, region))
    parts = [(region, _call(form, region, tools) if field == "call" else None) for field, region in answer]
    content = "".join(region for region, call in parts if not (call and call.name))
    calls = [call for _, call in parts if call]
    return ParsedResponse(content if content == text else content.strip(), "\n".join(reasoning).strip(), calls)


def _call(form: ResponseFormat, text: str, tools: Schemas) -> ToolCall:
    try:
        call = chat_parsing.parse_response(text, form.one_call, prefix="")["call"]
        name = call["name"]
        arguments = call["arguments"] if len(call) > 1 else {}  # under another key, they would be lost
        if form.has_bare_values:
            arguments = typed(name, arguments, tools)
        require_portable([name, arguments])
    except (ValueError, KeyError, TypeError, RecursionError):
        return _UNREADABLE
    return ToolCall(name, arguments) if name and isinstance(name, str) and isinstance(arguments, dict) else _UNREADABLE
