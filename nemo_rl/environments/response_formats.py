"""How each model family writes reasoning and tool calls, as response templates for transformers' parser.

A response is first cut into regions, which cannot fail. Each call is then parsed alone, so a bad one spoils no other.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

_NAME = r"\s*+(?P<name>[^\s<>]++)\s*+"
_NAMED = {"name": "{name}", "arguments": "{content}"}
_AS_WRITTEN = {"strip": False}


@dataclass(frozen=True)
class ResponseFormat:
    call: tuple[str, str] | None = None  # the patterns that open and close a call
    fields: dict[str, Any] | None = None  # the template's field that reads a call's `name` and `arguments`
    has_bare_values: bool = False  # so only the tool's schema tells 7 from "7"
    reasoning: tuple[str, str] = ("<think>", "</think>")
    framing: str | None = None  # marks that are part of no region

    def regions(self, with_calls: bool) -> ResponseTemplate:
        return self._with_calls if with_calls else self._without_calls

    @cached_property
    def one_call(self) -> ResponseTemplate:
        assert self.fields
        return _template(call=self.fields | {"optional": False})

    @cached_property
    def _without_calls(self) -> ResponseTemplate:
        return _template(**self._prose)

    @cached_property
    def _with_calls(self) -> ResponseTemplate:
        assert self.call
        opening, closing = self.call
        call = _between(f"(?P<opening>{opening})(?P<closing>)", f"(?P<closing>{closing})")  # it may never close
        return _template(**self._prose, call=call | {"transform": ["{opening}", "{content}", "{closing}"]})

    @property
    def _prose(self) -> dict[str, Any]:
        content = {"content_args": _AS_WRITTEN} | ({"close_pattern": self.framing} if self.framing else {})
        return {"content": content, "reasoning": _between(*self.reasoning)}


def _template(**fields: Any) -> ResponseTemplate:
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


def _between(opening: str, closing: str) -> dict[str, Any]:
    return {"open_pattern": opening, "close_pattern": closing, "content_args": _AS_WRITTEN}


def _json(before: str, after: str, transform: Any = _NAMED) -> dict[str, Any]:
    return {"open_pattern": rf"\A{before}", "close_pattern": rf"{after}\Z", "content": "json", "transform": transform}


def _xml(before: str, argument: str, after: str, **options: Any) -> dict[str, Any]:
    """Text between the arguments matches without a key, and a call that is cut short has no `end`. Both raise."""
    return {
        "open_pattern": rf"\A{before}",
        "close_pattern": rf"(?P<end>{after})\Z",
        "content": "xml-inline",
        "content_args": {"tag_pattern": rf"{argument}|\S", **options},
        "transform": _NAMED | {"end": "{end}"},
    }


def _deepseek(name: str) -> str:
    return "<\uff5c" + name.replace("_", "\u2581") + "\uff5c>"


PLAIN = ResponseFormat()

_TAGS = ("<tool_call>", "</tool_call>")
_HERMES = ResponseFormat(_TAGS, _json("<tool_call>", "</tool_call>", None))
_GLM = ResponseFormat(
    _TAGS,
    _xml(
        f"<tool_call>{_NAME}",
        r"<arg_key>\s*+(?P<key>[^<]*?)\s*+</arg_key>\s*+<arg_value>(?P<value>.*?)</arg_value>",
        "</tool_call>",
    ),
    has_bare_values=True,
)
_QWEN_XML = ResponseFormat(
    _TAGS,
    _xml(
        rf"<tool_call>\s*+<function={_NAME}>",
        r"<parameter=(?P<key>[^>]*+)>\n?(?P<value>.*?)\n?</parameter>",
        r"</function>\s*+(?:</tool_call>)?",
    ),
    has_bare_values=True,
)
_LLAMA = ResponseFormat(
    (r'\{\s*+"(?:name|type)"(?=.{0,200}?"parameters")', r"\}(?=[^}]*+\Z)"),
    _json(r"(?=\{)", "", {"name": "{content.name}", "arguments": "{content.parameters}"}),
)

_BEGIN, _SEPARATOR, _END = map(_deepseek, ("tool_call_begin", "tool_sep", "tool_call_end"))
_DEEPSEEK_V3 = ResponseFormat(
    (_BEGIN, _END),
    _json(f"{_BEGIN}function{_SEPARATOR}{_NAME}```json", rf"```\s*+(?:{_END})?"),
    framing=_deepseek("tool_calls_(?:begin|end)"),
)
_DEEPSEEK_V31 = ResponseFormat((_BEGIN, _END), _json(_BEGIN + _NAME + _SEPARATOR, _END), framing=_DEEPSEEK_V3.framing)

_DSML = "\uff5cDSML\uff5c"
_DEEPSEEK_V32 = ResponseFormat(
    (f"<{_DSML}invoke", f"</{_DSML}invoke>"),
    _xml(
        f'<{_DSML}invoke name="(?P<name>[^"]++)">',
        f'<{_DSML}parameter name="(?P<key>[^"]*+)" string="(?P<is_text>true|false)">(?P<value>.*?)</{_DSML}parameter>',
        f"</{_DSML}invoke>",
        value_parser_by={"group": "is_text", "parsers": {"false": {"name": "json"}}},
    ),
    framing=f"</?{_DSML}function_calls>",
)
_KIMI = ResponseFormat(
    (r"<\|tool_call_begin\|>", r"<\|tool_call_end\|>"),
    _json(
        r"<\|tool_call_begin\|>\s*+(?:functions\.)?(?P<name>[^\s<>:]++):\d++\s*+<\|tool_call_argument_begin\|>",
        r"<\|tool_call_end\|>",
    ),
    framing=r"<\|tool_calls_section_(?:begin|end)\|>",
)

# gpt-oss names a call's recipient before its channel or after it.
_START, _CHANNEL, _MESSAGE = r"(?:\A|<\|start\|>assistant)", r"<\|channel\|>", r"<\|message\|>"
_HARMONY = ResponseFormat(
    (rf"{_START}(?:{_CHANNEL}\w++)? ?to=", r"<\|(?:call|end)\|>"),
    _json(rf".*?to=(?:functions\.)?{_NAME}.*?{_MESSAGE}", r"<\|(?:call|end)\|>"),
    reasoning=(f"{_START}?{_CHANNEL}analysis{_MESSAGE}", r"<\|end\|>"),
    framing=rf"{_START}?{_CHANNEL}(?:final|commentary)(?: ?<\|constrain\|>\w++)?{_MESSAGE}|<\|(?:end|return)\|>",
)

FORMATS = (_HERMES, _GLM, _QWEN_XML, _DEEPSEEK_V3, _DEEPSEEK_V31, _DEEPSEEK_V32, _KIMI, _HARMONY, _LLAMA)
